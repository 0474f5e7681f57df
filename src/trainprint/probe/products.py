"""Matrix products of integers that are scaled by powers of two."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from trainprint.probe import operators
from trainprint.probe.hardware import fp8_formats, why_unsupported
from trainprint.probe.problem import (
    BF16,
    FP16,
    FP32,
    FP32_BITS,
    TF32,
    Case,
    Format,
    Integers,
    Operator,
    Problem,
    Tiled,
    floats,
    magnitudes,
    picks,
    signs,
    thinned,
)

# Hopper's and Ada's FP8 tensor cores keep 14 bits of a sum.
_FP8_BITS = 13
_TABLE_SIDE, _TABLE_ELEMENTS = 32, 1 << 18
_MAX_EXPONENT, _MAX_INNER_EXPONENT = 30, 8
_REMAINDER_TERMS = 4
# Operands or partial sums that were rounded to bf16 would be off by less than this share of the bound.
_ROUNDING = 2.0**-5


@dataclass(frozen=True)
class Product:
    formats: tuple[Format, Format]
    output: Format
    shape: tuple[int, int, int]
    """The rows, the inner length and the columns."""
    bits: tuple[int, int]
    bound: int
    layouts: tuple[str, str] = ("contiguous", "contiguous")
    batch: int | None = None
    operator: Operator = operators.product
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def _cancels(self) -> bool:
        return self.bound > self.output.bits

    def draw(self, random: np.random.Generator) -> Problem:
        rows, inner, columns = self.shape
        side = min(_TABLE_SIDE, _TABLE_ELEMENTS // inner)
        left, right = (self._climb_and_cancel if self._cancels else self._climb)(random, side)
        left, right = left * signs(random, (side, 1)), right * signs(random, (side, 1))
        of_rows, of_inner, of_columns = self._exponents(random, side)
        of_answer = of_rows + of_columns.T
        tables = [
            floats(left, self.formats[0].dtype, of_rows + of_inner),
            floats(right.T, self.formats[1].dtype, (of_columns - of_inner).T),
            floats(np.einsum("ik,jk->ij", left, right), self.output.dtype, of_answer),
        ]
        row, column = picks(random, side, rows), picks(random, side, columns)
        axes = [(row, None), (None, column), (row, column)]
        batch = (picks(random, 1, self.batch),) if self.batch else ()
        a, b, answer = (
            Tiled(table[None] if batch else table, batch + own, layout)
            for table, own, layout in zip(tables, axes, (*self.layouts, "contiguous"), strict=True)
        )
        scale = (Tiled(torch.ones(())),) if self.operator is operators.scaled_product else ()
        rounding = np.ldexp(_ROUNDING, of_answer + self.bound) if self.bound > BF16.bits else 0.0
        flops = 2 * rows * inner * columns * (self.batch or 1)
        return Problem(self.operator, (a, b, *scale), answer, self.options, rounding, flops)

    def _terms(self, random: np.random.Generator, side: int, length: int, room: int) -> tuple[Integers, Integers]:
        """Draw positive factors, whose products add up to `room` at most. Wide factors leave room for few terms."""
        left, right = (magnitudes(random, bits, (side, length)) for bits in self.bits)
        return left, thinned(random, right, room // ((2 ** self.bits[0] - 1) * (2 ** self.bits[1] - 1)))

    def _climb(self, random: np.random.Generator, side: int) -> tuple[Integers, Integers]:
        """The output is as wide as the sum, and shows every bit of it."""
        return self._terms(random, side, self.shape[1], 2**self.bound - 1)

    def _climb_and_cancel(self, random: np.random.Generator, side: int) -> tuple[Integers, Integers]:
        """The sum fills the accumulator and comes down to a small remainder, so that a narrow output shows any error.

        It adds x*y and takes away x1*y + x2*y1 + x2*y2, where x = x1 + x2 and y = y1 + y2. Taking away x*y itself would
        also cancel the error of a faulty multiplier.
        """
        length = (self.shape[1] - _REMAINDER_TERMS) // 4
        x, y = self._terms(random, side, length, 2**self.bound - 2**self.output.bits)
        x1, y1 = ((whole * random.integers(0, 256, whole.shape)) >> 8 for whole in (x, y))
        order = random.permutation(3 * length)
        descents = [np.hstack(parts)[:, order] for parts in ([x1, x - x1, x - x1], [-y, -y1, y1 - y])]
        # The remainder is at most (2**p - 1) * (2**q - 1) + (2**p - 1), which is less than 2**(p + q).
        p = min(self.output.bits // 2, self.formats[0].bits)
        q = min(self.output.bits - p, self.formats[1].bits)
        rests = np.zeros((2, side, self.shape[1] - 4 * length), np.int64)
        rests[0, :, :2] = random.integers(1, 2**p, (side, 2))
        rests[1, :, 0], rests[1, :, 1] = magnitudes(random, q, (side,)), signs(random, (side,))
        return np.hstack([x, descents[0], rests[0]]), np.hstack([y, descents[1], rests[1]])

    def _exponents(self, random: np.random.Generator, side: int) -> tuple[Integers, Integers, Integers]:
        """Scale rows and columns, and each inner index in opposite ways. No partial sum leaves the output's range."""
        widths = [each.bits for each in self.formats] if self._cancels else self.bits
        ranges = [each.exponents(bits) for each, bits in zip(self.formats, widths, strict=True)]
        low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
        inner = min(_MAX_INNER_EXPONENT, (high - low) // 6)
        lowest, highest = self.output.exponents(self.bound)
        low, high = max(low + inner, -(-lowest // 2), -_MAX_EXPONENT), min(high - inner, highest // 2, _MAX_EXPONENT)
        # They are spread evenly, so that the ends of the range are reached in every draw.
        count = high - low + 1
        of_rows, of_columns = (
            low + (random.permutation(side)[:, None] * count + random.integers(count, size=(side, 1))) // side
            for _ in range(2)
        )
        return of_rows, random.integers(-inner, inner + 1, (1, self.shape[1])), of_columns


def product_cases(device: torch.device) -> Iterator[Case]:
    for each in (FP32, TF32, BF16, FP16):
        for variant, product, share in _variants(each, device):
            reason = why_unsupported(each.name, device)
            yield Case("product", each.name, variant, product.draw, product.bound, share, unsupported=reason)
    for variant, product in _fp8_variants(device):
        yield Case("product", "fp8", variant, product.draw, product.bound, unsupported=why_unsupported("fp8", device))


def _square(each: Format, device: torch.device) -> tuple[int, int, int]:
    """The inner length is the longest, since comparing takes a time that does not grow with it."""
    if device.type == "cpu":
        # The formats that a CPU only emulates are tens of times slower. A rare fault needs many results to show in.
        if each is FP16:
            return (256, 256, 256)
        is_quick = each is FP32 or (each is BF16 and torch.backends.cpu.get_cpu_capability() == "AVX512")
        return (256, 2048, 256) if is_quick else (128, 1024, 128)
    return (4096, 8192, 4096) if each.dtype is torch.float32 else (8192, 8192, 4096)


def _variants(each: Format, device: torch.device) -> Iterator[tuple[str, Product, float]]:
    rows, inner, columns = _square(each, device)
    output = FP32 if each is TF32 else each
    # These widths fill the accumulator with no zero among the terms.
    dense = FP32_BITS - (inner if output is FP32 else inner // 4).bit_length() + 1
    wide, narrow = min(each.bits, dense - 4), dense - min(each.bits, dense - 4)
    both, flipped = ("transposed", "transposed"), ("transposed", "contiguous")
    base = Product((each, each), output, (rows, inner, columns), (dense - dense // 2, dense // 2), FP32_BITS)
    yield "square", base, 1
    yield "second transposed", replace(base, bits=(wide, narrow), layouts=("contiguous", "transposed")), 1
    yield "first transposed", replace(base, bits=(narrow, wide), layouts=flipped), 1
    yield "widest operands", replace(base, bits=(min(each.bits, 12),) * 2, layouts=both), 1
    if each is FP32:
        yield "widest first operand", replace(base, bits=(FP32_BITS, 1)), 0.5
        yield "widest second operand", replace(base, bits=(1, FP32_BITS)), 0.5
    elif each is not TF32 and device.type == "cuda" and not torch.version.hip:
        yield "to fp32", replace(base, output=FP32, bits=(6, 5), operator=operators.product_to_fp32), 1
    yield "input gradient", replace(base, operator=operators.linear_input_gradient), 0.5
    yield "weight gradient", replace(base, operator=operators.linear_weight_gradient, layouts=flipped), 0.5
    yield "batched", replace(base, shape=(rows // 4, inner, columns // 4), batch=8), 0.5
    yield "long and thin", replace(base, shape=(rows // 8, inner * 4, columns // 8)), 0.25
    # Edges and single rows have kernels of their own. These sums are exact even with a 16-bit accumulator.
    small = replace(base, bits=(2, 2), bound=BF16.bits)
    yield "odd sizes", replace(small, shape=(rows // 2 - 3, inner - 5, columns // 2 + 7)), 0.25
    yield "one row", replace(small, shape=(1, inner, columns * 2)), 0.25
    # Long sums leave fp16 few exponents to choose from. With one term, the results run from its least to its largest.
    yield "widest range", replace(base, bits=(1, 1), bound=1), 0.25


def _fp8_variants(device: torch.device) -> Iterator[tuple[str, Product]]:
    e4m3, e5m2 = fp8_formats(device)
    rows, inner, columns = _square(e4m3, device)
    # FP8 kernels take only this layout.
    layouts = ("contiguous", "transposed")
    for variant, formats, output, bits, is_fast in [
        ("narrow operands", (e4m3, e4m3), BF16, (2, 2), False),
        ("widest operands", (e4m3, e4m3), BF16, (4, 4), False),
        ("fast accumulation", (e4m3, e4m3), BF16, (2, 2), True),
        ("e5m2 gradient", (e5m2, e4m3), BF16, (3, 2), False),
        ("to fp32", (e4m3, e4m3), FP32, (3, 3), False),
    ]:
        options = {"output": str(output.dtype).removeprefix("torch."), "fast": is_fast}
        shape = (rows // 2, inner * 2, columns) if device.type != "cpu" else (rows, inner, columns)
        product = Product(formats, output, shape, bits, _FP8_BITS, layouts)
        yield variant, replace(product, operator=operators.scaled_product, options=options)
