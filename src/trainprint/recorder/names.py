"""The models of a training, and the names that they give their modules and tensors."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from trainprint.recorder import torch_internals

Named = list[tuple[str, torch.Tensor]]
_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrap(module: nn.Module) -> nn.Module:
    """Return the model inside DDP, torch.compile and similar wrappers."""
    while True:
        below = torch_internals.children(module)
        if isinstance(module, _PARALLEL_WRAPPERS):
            module = below["module"]
        elif inner := torch_internals.WRAPPER_ATTRIBUTES.intersection(below):
            module = below[min(inner)]
        else:
            return module


class Model:
    """Held weakly, so that a copy made for one evaluation is freed as it would be without us."""

    def __init__(self, root: nn.Module, label: str) -> None:
        self.root = weakref.ref(root)
        self.label = label
        self.trained = False
        self.started = False
        self._parameter_tables: list[tuple[str, dict[str, Any]]] = []
        self._buffer_tables: list[tuple[str, dict[str, Any]]] = []

    def modules(self) -> list[tuple[str, nn.Module]]:
        root = self.root()
        return [] if root is None else list(_named_modules(root, self.label, set()))

    def scan(self) -> list[tuple[str, nn.Module]]:
        modules = self.modules()
        dotted = [(f"{name}." if name else "", module) for name, module in modules]
        self._parameter_tables = [(prefix, torch_internals.own_parameters(module)) for prefix, module in dotted]
        self._buffer_tables = [(prefix, torch_internals.own_buffers(module)) for prefix, module in dotted]
        return modules

    def parameters(self) -> Named:
        return _tensors(self._parameter_tables)

    def buffers(self) -> Named:
        return _tensors(self._buffer_tables)


class Models:
    def __init__(self) -> None:
        self.known: list[Model] = []
        self.by_module: dict[int, tuple[str, Model]] = {}
        self._watched: dict[int, weakref.ref[nn.Module]] = {}
        self._labels: Counter[str] = Counter()

    def adopt(self, module: nn.Module, label: str | None = None) -> Model:
        """Start to track a model. Each model after the first has its class name in front of its tensors' names."""
        root = unwrap(module)
        if label is None:
            label = type(root).__name__ if self._labels else ""
        self._labels[label] += 1
        model = Model(root, label if self._labels[label] == 1 else f"{label}#{self._labels[label]}")
        self.known.append(model)
        self.rescan(model)
        return model

    def rescan(self, model: Model) -> None:
        for name, module in model.scan():
            if id(module) not in self.by_module:
                self.by_module[id(module)] = (name, model)
                self._watched[id(module)] = weakref.ref(module, partial(self._forget, id(module)))

    def discover(self, wanted: nn.Module | list[torch.Tensor]) -> None:
        """Adopt the outermost modules that hold a given module, or some given parameters."""
        # Without a collection, a dead container that holds the module would name it in some runs only.
        gc.collect()
        # isinstance would read __class__, which wakes lazy proxies.
        everything = [
            item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)
        ]
        holders: dict[int, list[tuple[str, str, nn.Module]]] = {}
        for module in everything:
            for key, held in (
                *torch_internals.children(module).items(),
                *torch_internals.own_parameters(module).items(),
            ):
                holders.setdefault(id(held), []).append((type(module).__name__, key, module))
        for start in [wanted] if isinstance(wanted, nn.Module) else wanted:
            top: Any = start
            climbed = {id(top)}
            while above := [holder for holder in holders.get(id(top), ()) if id(holder[2]) not in climbed]:
                top = min(above, key=lambda holder: holder[:2])[2]
                climbed.add(id(top))
            if isinstance(top, nn.Module):
                if found := self.by_module.get(id(unwrap(top))):
                    self.rescan(found[1])
                else:
                    self.adopt(top)

    def _forget(self, key: int, dead: object) -> None:
        self._watched.pop(key, None)
        _, model = self.by_module.pop(key)
        if model.root() is None:
            self.known = [other for other in self.known if other is not model]


def _named_modules(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    if id(module) not in seen:
        seen.add(id(module))
        yield name, module
        for key, child in torch_internals.children(module).items():
            if isinstance(child, nn.Module):
                yield from _named_modules(child, f"{name}.{key}" if name else key, seen)


def _tensors(tables: list[tuple[str, dict[str, Any]]]) -> Named:
    """List the named tensors. A tied tensor is listed once, under its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, table in tables:
        if table:
            for key, tensor in table.items():
                if tensor is not None and id(tensor) not in found:
                    found[id(tensor)] = (prefix + key, tensor)
    return list(found.values())
