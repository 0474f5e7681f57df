"""A case of the probe, and one problem drawn from it: operands, an operator, and the right answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainprint.probe import operators

Integers = NDArray[np.int64]
Operator = Callable[..., torch.Tensor]
FP32_BITS = 24
"""fp32 holds every integer below 2**24, and so do the accumulators of 16-bit and TF32 tensor cores."""


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    bits: int
    """The significant bits, with the implied one."""

    def exponents(self, bits: int) -> tuple[int, int]:
        """Return the powers of two by which every integer below 2**bits can be scaled, and stay a normal number."""
        limits = torch.finfo(self.dtype)
        return round(math.log2(limits.tiny)), math.floor(math.log2(limits.max)) - bits


FP32 = Format("fp32", torch.float32, FP32_BITS)
TF32 = Format("tf32", torch.float32, 11)
BF16 = Format("bf16", torch.bfloat16, 8)
FP16 = Format("fp16", torch.float16, 11)


@dataclass(frozen=True)
class Tiled:
    """A large tensor that repeats the slices of a small table, in random order.

    The host then needs integer arithmetic only for the table, while the device computes every element. Each sum is
    computed in many places, which tells a fault in one place from an algorithm that is wrong in all.
    """

    table: torch.Tensor
    picks: tuple[torch.Tensor | None, ...] = ()
    layout: str = "contiguous"

    def on(self, device: torch.device) -> torch.Tensor:
        return operators.expand(self.table, self.picks, self.layout, device)


@dataclass(frozen=True)
class Problem:
    operator: Operator
    operands: tuple[Tiled, ...]
    answer: Tiled
    options: dict[str, Any] = field(default_factory=dict)
    rounding: NDArray[np.float64] | float = 0.0
    """For each cell of the answer's table, the most that an inexact algorithm could be off. It passes nothing."""
    flops: int = 0


@dataclass(frozen=True)
class Case:
    kind: str
    dtype: str
    variant: str
    draw: Callable[[np.random.Generator], Problem]
    bound: int | None = None
    """The positive terms of each sum add up to less than 2**bound, in its own unit, and so do the negative ones.

    Every partial sum, in any order, is then an integer of that many bits. It is None where nothing is added.
    """
    share: float = 1.0
    """How much of the probe's time it gets, relative to the other cases."""
    inexact_by: str | None = None
    """The algorithm, inexact by design, that a library may choose for it."""
    unsupported: str | None = None
    """Why the device cannot run it."""
    fills_memory: bool = False
    executions: int | None = None
    """It is set for a collective, which every rank must execute equally often, whatever each of them finds."""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.dtype} {self.variant}"


def picks(random: np.random.Generator, choices: int, count: int) -> torch.Tensor:
    """Choose `count` slices of a table in random order, each about equally often."""
    return torch.from_numpy(random.permutation(count) % choices)


def magnitudes(random: np.random.Generator, bits: int, shape: tuple[int, ...]) -> Integers:
    """Draw integers of exactly `bits` bits, so that sums come close to their bound and use the whole accumulator."""
    return random.integers(1 << (bits - 1), 1 << bits, shape)


def signs(random: np.random.Generator, shape: tuple[int, ...]) -> Integers:
    return random.integers(0, 2, shape) * 2 - 1


def thinned(random: np.random.Generator, rows: Integers, most: int) -> Integers:
    """Keep `most` entries of each row, in random places, and make the others zero."""
    length = rows.shape[1]
    if most >= length:
        return rows
    kept = np.zeros_like(rows)
    for row, thin in zip(rows, kept, strict=True):
        places = random.choice(length, most, replace=False)
        thin[places] = row[places]
    return kept


def floats(integers: NDArray[Any], dtype: torch.dtype, exponents: Integers | int = 0) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(np.ldexp(integers.astype(np.float32), np.int32(exponents)))).to(dtype)
