"""Finds the models that a training holds but never trains, such as an EMA copy, so that their end state is seen."""

import weakref
from collections import Counter

from torch import nn

from trainprint.recorder import torch_internals
from trainprint.recorder.names import Model


class OtherModels:
    """It is told of each module that is built, copied or loaded, and names the models in that order."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._models: list[Model] = []
        self._labels: Counter[str] = Counter()
        self._has_news = False

    def see(self, module: nn.Module) -> None:
        self._modules[id(module)] = module
        # A loss module that is built anew at each step is not worth a search.
        self._has_news = self._has_news or bool(vars(module).get("_parameters"))

    def see_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        self._has_news = True

    def alive(self) -> list[Model]:
        """Return every outermost module that has parameters."""
        if self._has_news:
            self._has_news = False
            self._find_outermost()
        self._models = [model for model in self._models if model.root() is not None]
        return self._models

    def _find_outermost(self) -> None:
        # Another thread may build a module meanwhile, so the references are copied first.
        living = (reference() for reference in self._modules.valuerefs())
        modules = [module for module in living if module is not None and "_modules" in vars(module)]
        held = {id(child) for module in modules for child in torch_internals.children(module).values()}
        known = {id(model.root()): model for model in self._models}
        self._models = []
        for module in modules:
            if id(module) in held or next(nn.Module.parameters(module), None) is None:
                continue
            model = known.get(id(module)) or Model(module, self._new_label(type(module).__name__))
            model.scan()
            self._models.append(model)

    def _new_label(self, name: str) -> str:
        self._labels[name] += 1
        return name if self._labels[name] == 1 else f"{name}#{self._labels[name]}"
