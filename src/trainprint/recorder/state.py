"""The weights, buffers and optimizer state of a training, by name."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from trainprint.recorder.names import Model, Models, Named
from trainprint.recorder.nesting import tensors_in


@dataclass(frozen=True)
class _Holdings:
    """What an optimizer trains."""

    ids: list[int]
    models: list[Model]
    named: Named
    """In the models' order, whatever the optimizer's groups are; then `loose`."""
    loose: Named
    """Tensors that no module holds."""


class StateReader:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._holdings: weakref.WeakKeyDictionary[Optimizer, _Holdings] = weakref.WeakKeyDictionary()

    def parameters_of(self, optimizer: Optimizer) -> tuple[list[Model], Named]:
        holdings = self._held_by(optimizer)
        return holdings.models, holdings.named

    def loose_parameters(self, optimizers: Iterable[Optimizer]) -> Named:
        return [pair for optimizer in optimizers for pair in self._held_by(optimizer).loose]

    def optimizer_state(self, optimizers: Iterable[Optimizer]) -> Named:
        named = []
        for optimizer in optimizers:
            states = optimizer.state
            for name, parameter in self._held_by(optimizer).named:
                for key, value in states.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor):
                        named.append((f"{name}.{key}", value))
                    else:
                        named += [(f"{name}.{key}{path}", tensor) for path, tensor in tensors_in(value)]
        return named

    def everything(self, models: list[Model], optimizers: list[Optimizer]) -> Iterator[tuple[str, Named]]:
        yield "weight", [pair for model in models for pair in model.parameters()] + self.loose_parameters(optimizers)
        yield "buffer", [pair for model in models for pair in model.buffers()]
        yield "optimizer", self.optimizer_state(optimizers)

    def _held_by(self, optimizer: Optimizer) -> _Holdings:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        ids = list(map(id, parameters))
        holdings = self._holdings.get(optimizer)
        if holdings is None or holdings.ids != ids:
            holdings = self._find(parameters)
            if holdings.loose:
                self._models.discover([parameter for _, parameter in holdings.loose])
                holdings = self._find(parameters)
            self._holdings[optimizer] = holdings
        return holdings

    def _find(self, parameters: list[torch.Tensor]) -> _Holdings:
        unnamed = {id(parameter): (f"param.{position}", parameter) for position, parameter in enumerate(parameters)}
        models, named = [], []
        for model in self._models.known:
            if own := [pair for pair in model.parameters() if unnamed.pop(id(pair[1]), None)]:
                models.append(model)
                named += own
        loose = list(unnamed.values())
        return _Holdings(list(map(id, parameters)), models, named + loose, loose)
