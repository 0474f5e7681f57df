"""Notes the state of each step that is no tensor: the optimizers' settings, the loss scale and the modules' modes."""

import json
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from trainprint.core.step_settings import IN_EVAL_MODE, LOSS_SCALE, optimizer_setting
from trainprint.recorder.watches.values import as_number

# A schedule keeps its own constants in the groups. They reach the training only through the other settings.
_NOT_SETTINGS = frozenset(("params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"))


class StepSettings:
    """It hands on only what has changed, so a constant setting costs one row for the whole run."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._optimizer_count = 0
        self._groups: dict[tuple[int, int], dict[str, Any]] = {}
        self._values: dict[str, Any] = {}
        self._changes: dict[str, str] = {}

    def see_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._numbers:
            self._numbers[optimizer] = self._optimizer_count
            self._optimizer_count += 1
        number = self._numbers[optimizer]
        for position, group in enumerate(optimizer.param_groups):
            known = self._groups.setdefault((number, position), {})
            for key, value in group.items():
                # A tensor or a list may have changed in place.
                is_same = key in known and known[key] is value and not isinstance(value, torch.Tensor | list)
                if not is_same and key not in _NOT_SETTINGS:
                    known[key] = value
                    if (plain := _plain(value)) is not None:
                        self._set(optimizer_setting(number, position, key), plain)

    def see_loss_scale(self, scale: float) -> None:
        self._set(LOSS_SCALE, scale)

    def see_modes(self, in_eval: list[str]) -> None:
        if in_eval != self._values.get(IN_EVAL_MODE):
            self._set(IN_EVAL_MODE, in_eval)

    def take_changes(self) -> dict[str, str]:
        changes, self._changes = self._changes, {}
        return changes

    def _set(self, name: str, value: Any) -> None:
        if self._values.get(name) != value:
            self._values[name] = value
            self._changes[name] = json.dumps(value)


def _plain(value: Any) -> Any:
    """Return a flag, a number or a short list of them, and None for anything else."""
    if isinstance(value, bool):
        return value
    if isinstance(value, tuple | list) and len(value) <= 4:
        items = list(map(_plain, value))
        return None if None in items else items
    return as_number(value)
