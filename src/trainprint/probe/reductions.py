"""Sums and running sums of integers."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from trainprint.probe import operators
from trainprint.probe.problem import (
    BF16,
    FP32,
    FP32_BITS,
    Case,
    Format,
    Problem,
    Tiled,
    floats,
    magnitudes,
    picks,
    signs,
)

_TABLE_ROWS = 32
_MAX_EXPONENT = 30


def _draw(each: Format, shape: tuple[int, int], variant: str, random: np.random.Generator) -> Problem:
    rows, length = shape
    bits = min(each.bits, FP32_BITS - (length - 1).bit_length())
    terms = magnitudes(random, bits, (_TABLE_ROWS, length)) * signs(random, (_TABLE_ROWS, 1))
    exponents = random.integers(-_MAX_EXPONENT, _MAX_EXPONENT + 1, (_TABLE_ROWS, 1))
    chosen = (picks(random, _TABLE_ROWS, rows),)
    operand = Tiled(
        floats(terms, each.dtype, exponents), chosen, "transposed" if variant == "columns" else "contiguous"
    )
    if variant == "running":
        return Problem(
            operators.running_total, (operand,), Tiled(floats(terms.cumsum(1), FP32.dtype, exponents), chosen)
        )
    return Problem(operators.total, (operand,), Tiled(floats(terms.sum(1), FP32.dtype, exponents[:, 0]), chosen))


def reduction_cases(device: torch.device) -> Iterator[Case]:
    shape = (512, 2048) if device.type == "cpu" else (8192, 8192)
    for each, variant in [(FP32, "rows"), (FP32, "columns"), (BF16, "rows"), (FP32, "running")]:
        yield Case("sum", each.name, variant, partial(_draw, each, shape, variant), FP32_BITS, share=0.25)
