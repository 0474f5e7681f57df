"""Watches for parameters that a model keeps in a plain list or dict, where `parameters()` does not find them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn

from trainprint.core.facts import Facts
from trainprint.digests.queue import DigestQueue
from trainprint.recorder.names import Model, Named
from trainprint.recorder.watches.values import readable

_MAX_ITEMS, _MAX_DEPTH = 256, 2
_WATCHED_STEPS = 12


class UnregisteredWatch:
    """The trace has no weights of such parameters, so it looks for itself whether they move."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._steps = 0
        self._first_seen: dict[str, tuple[int, bytes]] = {}
        self._moved: set[str] = set()

    def step_ends(self, step: int, models: Iterable[Model], held: Callable[[], Collection[int]]) -> None:
        """`held` gives the ids of the parameters that any optimizer holds."""
        self._steps += 1
        if self._steps > (_WATCHED_STEPS if self._first_seen else 1):
            return
        found = [pair for model in models for pair in _unregistered(model)]
        updated = held() if found else ()
        still = []
        for name, parameter in found:
            if id(parameter) in updated or parameter.grad is None or readable(parameter) is None:
                continue
            (queue := DigestQueue()).add(parameter)
            digest = queue.drain()
            first_step, first_digest = self._first_seen.setdefault(name, (step, digest))
            if digest != first_digest:
                self._moved.add(name)
            elif step > first_step and name not in self._moved:
                still.append(name)
        self._facts.pop("unregistered", None)
        if still:
            self._facts["unregistered"] = {"step": self._first_seen[still[0]][0], "tensors": still}


def _unregistered(model: Model) -> Named:
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, module in model.modules():
        for key, value in vars(module).items():
            if type(value) in (list, tuple, dict) and value and key not in ("_parameters", "_modules", "_buffers"):
                for name, parameter in _parameters_in(f"{prefix}.{key}" if prefix else key, value, _MAX_DEPTH):
                    found.setdefault(id(parameter), (name, parameter))
    registered = {id(parameter) for _, parameter in model.parameters()} if found else set()
    return [pair for key, pair in found.items() if key not in registered and pair[1].requires_grad]


def _parameters_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    # isinstance would read __class__, which wakes lazy proxies.
    if issubclass(type(value), nn.Parameter):
        yield name, value
    elif issubclass(type(value), nn.Module):
        yield from nn.Module.named_parameters(value, name)
    elif depth and type(value) in (list, tuple, dict):
        for key, item in islice(value.items() if type(value) is dict else enumerate(value), _MAX_ITEMS):
            yield from _parameters_in(f"{name}[{key}]", item, depth - 1)
