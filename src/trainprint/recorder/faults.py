"""The `fault.*` settings: one bit, flipped in the training's own tensor. The checks are told nothing of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainprint.core.errors import did_you_mean
from trainprint.core.places import MIN_ELEMENTS_FOR_A_FLIP
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def flip_bit(tensor: torch.Tensor, index: Sequence[int], bit: int) -> None:
    """Flip one bit in place without autograd noticing, as hardware would."""
    width = tensor.element_size() * 8
    with unobserved():
        element = tensor.data[tuple(index)].view(_INTEGERS[width // 8])
        element.bitwise_xor_(-(1 << bit) if bit == width - 1 else 1 << bit)


class FaultPlanter:
    def __init__(self, fault: Mapping[str, Any]) -> None:
        self._fault = fault
        self._waiting = True
        self._offered: list[str] = []
        self._problem: str | None = None

    def is_for(self, rank: int) -> bool:
        return bool(self._fault["rank"] == rank)

    def offer(self, step: int, kind: str, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        if not self._waiting or (step, kind) != (self._fault["step"], self._fault["kind"]):
            return
        if self._fault.get("prefers_large_tensor"):
            named = sorted(
                named, key=lambda pair: torch_internals.local_shard(pair[1]).numel() < MIN_ELEMENTS_FOR_A_FLIP
            )
        for name, tensor in named:
            self._offered.append(name)
            if self._fault["tensor"] in (None, name):
                self._waiting = False
                self._problem = self._plant(name, torch_internals.local_shard(tensor))
                return

    def problem(self) -> str | None:
        """Say why nothing was flipped, or return None if the fault was planted."""
        if not self._waiting:
            return self._problem
        step, kind, name = (self._fault[key] for key in ("step", "kind", "tensor"))
        if not self._offered:
            return f"the training has no {kind} at step {step}"
        return f"there is no {kind} '{name}' at step {step}.{did_you_mean(name, self._offered)}"

    def _plant(self, name: str, tensor: torch.Tensor) -> str | None:
        index, bit = self._fault["index"], self._fault["bit"]
        if tensor.is_sparse:
            tensor = tensor._values()
        shape = list(tensor.shape)
        if isinstance(index, int) and index < math.prod(shape):
            index = [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
        if isinstance(index, int) or len(index) != len(shape) or any(map(int.__ge__, index, shape)):
            return f"fault.index={index} is not in '{name}', whose shape is {shape}"
        if tensor.element_size() not in _INTEGERS or bit >= tensor.element_size() * 8:
            return f"fault.bit={bit} is not in an element of '{name}', which is {tensor.dtype}"
        flip_bit(tensor, index, bit)
        return None
