"""Watches which parameters the optimizers hold, at what rates, and whether their gradients are cleared."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

from trainprint.core.facts import Facts, Trainable
from trainprint.recorder.names import Model, Named
from trainprint.recorder.stats import tensor_stats
from trainprint.recorder.watches.values import is_due, number_or, readable

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MEASURED_STEP = 2


@dataclass
class _Group:
    rate: float | None = None
    rated_steps: int = 0


@dataclass
class _Watched:
    """What is known of one optimizer."""

    steps: int = 0
    named: Named = field(default_factory=list)
    groups: list[_Group] = field(default_factory=list)
    uncleared: list[tuple[str, torch.Tensor, int]] = field(default_factory=list)
    """The parameters whose gradient has stood since the last step, each with that gradient's id."""
    has_backward: bool = False


class OptimizerWatch:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._trainable, self._unheld = facts.setdefault("trainable", {}), facts.setdefault("unheld", {})
        self._built: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watched: weakref.WeakKeyDictionary[Optimizer, _Watched] = weakref.WeakKeyDictionary()
        self._held: set[str] = set()
        self._reached: set[str] = set()

    def see_optimizer(self, optimizer: Optimizer) -> None:
        self._built.add(optimizer)

    def parameters_of(self, optimizer: Optimizer) -> Named:
        return self._watched[optimizer].named if optimizer in self._watched else []

    def held_ids(self) -> set[int]:
        stepped = {id(each) for watched in self._watched.values() for _, each in watched.named}
        return stepped | {id(each) for optimizer in self._built for each in _parameters(optimizer)}

    def backward_begins(self) -> None:
        for watched in self._watched.values():
            if watched.uncleared:
                # The values decide, since zeroing through `.data` leaves no other sign.
                watched.uncleared = [each for each in watched.uncleared if _has_nonzero_gradient(each[1])]
                watched.has_backward = True

    def backward_ends(self, step: int, models: Iterable[Model]) -> None:
        waiting = {id(each) for optimizer in self._built for each in _parameters(optimizer)}
        for model in models:
            for name, parameter in model.parameters():
                if not parameter.is_leaf or parameter.grad is None or not parameter.requires_grad:
                    continue
                self._reached.add(name)
                if name not in self._held:
                    unheld = self._unheld.setdefault(name, {"step": step, "sightings": 0, "has_idle_optimizer": False})
                    unheld["sightings"] += 1
                    unheld["has_idle_optimizer"] = id(parameter) in waiting

    def see_gradients(self, step: int, optimizer: Optimizer, named: Named) -> None:
        if (watched := self._watched.get(optimizer)) is None:
            watched = self._watched[optimizer] = _Watched()
            self._facts["optimizers"] = max(self._facts.get("optimizers", 0), len(self._watched))
        watched.named = named
        if watched.has_backward and "carried" not in self._facts:
            carried = [name for name, parameter, gradient in watched.uncleared if id(parameter.grad) == gradient]
            if carried:
                self._facts["carried"] = {"step": step, "tensors": carried}
        watched.uncleared, watched.has_backward = [], False

    def optimizer_ends(self, optimizer: Optimizer, models: Iterable[Model], *, is_skipped: bool) -> None:
        """Call this straight after the update, while the gradients and the rates are those of the step."""
        if (watched := self._watched.get(optimizer)) is None:
            return
        watched.steps += 1
        if isinstance(optimizer, Optimizer):
            self._count_rated_steps(optimizer, watched, models, is_skipped=is_skipped)
        if is_due(watched.steps):
            watched.uncleared = [
                (name, each, id(each.grad)) for name, each in watched.named if each.is_leaf and each.grad is not None
            ]

    def _count_rated_steps(
        self, optimizer: Optimizer, watched: _Watched, models: Iterable[Model], *, is_skipped: bool
    ) -> None:
        watched.groups += [_Group() for _ in optimizer.param_groups[len(watched.groups) :]]
        measured = []
        for group, settings in zip(watched.groups, optimizer.param_groups, strict=False):
            previous, group.rate = group.rate, number_or(settings.get("lr"), 1.0)
            # During a warm-up, an update may rightly be too small to move a bit.
            is_settled = previous is not None and number_or(settings.get("initial_lr"), 0) / 2 <= group.rate <= previous
            if is_settled and group.rate > 0 and not is_skipped:
                group.rated_steps += 1
                if group.rated_steps == _MEASURED_STEP:
                    measured.append(group)
        if measured or is_due(watched.steps):
            self._describe_parameters(optimizer, watched, models, measured)

    def _describe_parameters(
        self, optimizer: Optimizer, watched: _Watched, models: Iterable[Model], measured: list[_Group]
    ) -> None:
        groups = {
            id(parameter): group
            for group, settings in zip(watched.groups, optimizer.param_groups, strict=False)
            for parameter in settings["params"]
        }
        containers: set[str] | None = None
        has_no_gradient = all(parameter.grad is None for _, parameter in watched.named)
        for name, parameter in watched.named:
            self._held.add(name)
            self._unheld.pop(name, None)
            if not parameter.requires_grad or (group := groups.get(id(parameter))) is None:
                continue
            if name not in self._trainable:
                containers = _containers(models) if containers is None else containers
                self._trainable[name] = _described(name, parameter, containers)
            trainable = self._trainable[name]
            trainable["rated_steps"] = max(group.rated_steps, trainable.get("rated_steps", 0))
            if name in self._reached and parameter.grad is None:
                trainable["lost_gradient"] = True
                trainable["lost_all_gradients"] = has_no_gradient
            if any(group is each for each in measured):
                trainable["update"] = (group.rate or 0) * _gradient_over_weight(parameter)


def _described(name: str, parameter: torch.Tensor, containers: set[str]) -> Trainable:
    described: Trainable = {"is_matrix": parameter.dim() > 1, "is_half": parameter.element_size() < 4}
    parts = name.split(".")
    described["branches"] = [
        ".".join(parts[: end + 1])
        for end in range(len(parts))
        if ".".join(parts[:end]) in containers or "expert" in parts[end].lower()
    ]
    return described


def _containers(models: Iterable[Model]) -> set[str]:
    return {name for model in models for name, module in model.modules() if isinstance(module, _CONTAINERS)}


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


def _has_nonzero_gradient(parameter: torch.Tensor) -> bool:
    gradient = readable(parameter.grad)
    return gradient is not None and bool(gradient.any())


def _gradient_over_weight(parameter: torch.Tensor) -> float:
    if readable(parameter) is None or readable(parameter.grad) is None:
        return 0
    sizes = tensor_stats(each for each in (parameter.grad, parameter) if each is not None)
    gradient, weight = (size[0] for size in sizes if size is not None)
    ratio = gradient / max(weight, 1e-30)
    return ratio if math.isfinite(ratio) else 0
