"""The ground truth: the real bytes of every tensor that the manual says is recorded.

It has hooks of its own and takes no digest, so that it also shows a tensor that the recorder leaves out.
"""

from collections.abc import Iterable
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder.nesting import tensors_in


class Row(NamedTuple):
    step: int
    kind: str
    tensor: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytes

    def values(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.content), dtype=self.dtype)


class Truth(NamedTuple):
    """The first tensor whose bytes differ. `index` is None unless one element does, and `bit` unless one bit."""

    step: int
    kind: str
    tensor: str
    index: list[int] | None = None  # type: ignore[assignment]
    bit: int | None = None


class Oracle:
    def __init__(self, model: nn.Module) -> None:
        self.rows: list[Row] = []
        self.step = 0
        self._newest: nn.Module | None = None
        for name, module in model.named_modules():
            module.register_forward_pre_hook(self._entered)
            module.register_forward_hook(partial(self._left, name))

    def see(self, kind: str, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        with unobserved():
            for name, tensor in named:
                plain = tensor.detach().cpu()
                content = (plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).numpy().tobytes()
                self.rows.append(Row(self.step, kind, name, tensor.dtype, tuple(tensor.shape), content))

    def _entered(self, module: nn.Module, args: Any) -> None:
        self._newest = module

    def _left(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._newest is module:
            found = enumerate(tensors_in(output))
            self.see("activation", [(name + path if place else name, tensor) for place, (path, tensor) in found])


def first_change(clean: list[Row], rows: list[Row]) -> Truth | None:
    for left, right in zip_longest(clean, rows):
        if left == right:
            continue
        if left is None or right is None or left[:-1] != right[:-1]:
            return Truth(*(right or left)[:3])
        kind = f"u{left.dtype.itemsize}"
        flipped = np.frombuffer(left.content, kind) ^ np.frombuffer(right.content, kind)
        if len(places := np.flatnonzero(flipped)) > 1:
            return Truth(*left[:3])
        bits, index = int(flipped[places[0]]), list(map(int, np.unravel_index(places[0], left.shape)))
        return Truth(left.step, left.kind, left.tensor, index, bits.bit_length() - 1 if bits.bit_count() == 1 else None)
    return None
