"""Watches for parameters that were never given a value, and for tied parameters that have come apart."""

import sys
import weakref
from collections.abc import Hashable, Iterable

import torch
from torch import nn

from trainprint.core.facts import Facts
from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals
from trainprint.recorder.call_sites import source_line
from trainprint.recorder.names import Model
from trainprint.recorder.watches.values import readable

_SAMPLED_ELEMENTS = 256
# The upper half of a pointer into the heap or a library, on 64-bit Linux. As a float it is about 4e-41.
_POINTER_HALVES = (0x5500, 0x7FFF)
_Slot = tuple["weakref.ref[nn.Module]", str]


class ParameterWatch:
    """It refers to modules only. A weak reference to a parameter would make `torch.utils.swap_tensors` fail."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._lines: dict[tuple[int, type, str], str | None] = {}
        self._holders: dict[Hashable, _Slot] = {}
        self._ties: dict[tuple[int, str], tuple[_Slot, _Slot]] = {}
        self._examined: weakref.WeakSet[Model] = weakref.WeakSet()

    def see_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        """Call this when a parameter is registered."""
        if parameter is not None:
            self._lines[id(module), type(module), name] = source_line(sys._getframe(1))
            with unobserved():
                self._note_memory(module, name, parameter)

    def find_ties(self, root: nn.Module) -> None:
        """Note the parameters that share their memory now, as they do after an assignment to `.data`."""
        with unobserved():
            for module in nn.Module.modules(root):
                for name, parameter in torch_internals.own_parameters(module).items():
                    if parameter is not None:
                        self._note_memory(module, name, parameter)

    def backward_begins(self, step: int, models: Iterable[Model]) -> None:
        """Look only now, since a layer may set its parameters in its first forward pass."""
        for model in models:
            if model not in self._examined:
                self._examined.add(model)
                self._find_uninitialised(model)
                if (root := model.root()) is not None:
                    self.find_ties(root)
            if self._ties and "untied" not in self._facts and (untied := self._untied(model)):
                self._facts["untied"] = {"step": step, "tensors": untied}

    def _note_memory(self, module: nn.Module, name: str, parameter: torch.Tensor) -> None:
        memory, slot = _memory_of(parameter), (weakref.ref(module), name)
        earlier = self._holders.get(memory)
        held = _parameter_in(earlier) if earlier else None
        if earlier is None or held is None or _memory_of(held) != memory:
            self._holders[memory] = slot
        elif earlier[0]() is not module or earlier[1] != name:
            self._ties[id(module), name] = (earlier, slot)

    def _untied(self, model: Model) -> list[str]:
        prefixes = {id(module): f"{name}." if name else "" for name, module in model.modules()}
        names = []
        for slots in self._ties.values():
            one, other = map(_parameter_in, slots)
            if one is None or other is None or not all(id(module()) in prefixes for module, _ in slots):
                continue
            if _memory_of(one) != _memory_of(other) and one.shape == other.shape:
                names += [prefixes[id(module())] + name for module, name in slots]
        return names

    def _find_uninitialised(self, model: Model) -> None:
        for prefix, module in model.modules():
            for name, parameter in torch_internals.own_parameters(module).items():
                if parameter is not None and _looks_uninitialised(parameter):
                    line = self._lines.get((id(module), type(module), name))
                    self._facts.setdefault("uninitialised", {})[f"{prefix}.{name}" if prefix else name] = line


def _parameter_in(slot: _Slot) -> torch.Tensor | None:
    module = slot[0]()
    table = {} if module is None else vars(module).get("_parameters", {})
    return next((parameter for name, parameter in table.items() if name == slot[1]), None)


def _memory_of(parameter: torch.Tensor) -> Hashable:
    is_plain = type(parameter) in PLAIN_TYPES and parameter.layout is torch.strided and not parameter.is_nested
    if is_plain and not torch_internals.inside_functorch() and (address := parameter.data_ptr()):
        return parameter.device, address, parameter.numel()
    return id(parameter)


def _looks_uninitialised(parameter: torch.Tensor) -> bool:
    """Deterministic mode fills new memory with NaN. Otherwise it holds what the heap held, which is often pointers."""
    values = readable(parameter)
    if values is None or torch_internals.times_written(parameter) or not values.is_contiguous():
        return False
    sample = values.detach().view(-1)[:_SAMPLED_ELEMENTS]
    if sample.isnan().all():
        return True
    if sample.dtype is not torch.float32 or not sample.is_cpu:
        return False
    upper_halves = sample.view(torch.int32)[1::2]
    return bool(((upper_halves >= _POINTER_HALVES[0]) & (upper_halves <= _POINTER_HALVES[1])).any())
