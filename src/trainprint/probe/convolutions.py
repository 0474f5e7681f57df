"""Convolutions of integers with a 3 by 3 kernel, and both of their gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from trainprint.probe import operators
from trainprint.probe.hardware import why_unsupported
from trainprint.probe.problem import (
    BF16,
    FP16,
    FP32,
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

_TRANSFORMS = "a Winograd or FFT convolution"
_SIDE = 16
_DENSE_SLICES, _SPARSE_SLICES = 3, 4
_ROUNDING = 2.0**-4
_SHIFTS = list(product(range(3), repeat=2))


@dataclass(frozen=True)
class Convolution:
    """No switch keeps a convolution's partial sums in fp32, so they are bounded by the output's own width."""

    format: Format
    images: int
    channels: int
    layout: str

    @property
    def bound(self) -> int:
        return FP32.bits if self.format is TF32 else self.format.bits

    def forward(self, random: np.random.Generator) -> Problem:
        images, weight = self._operands(random, self.channels, 3)
        of_images, of_filters = self._picks(random, self.images)
        operands = (self._tiled(images, of_images), self._tiled(weight, of_filters))
        return self._problem(operators.convolution, operands, _correlate(images, weight), of_images, of_filters)

    def input_gradient(self, random: np.random.Generator) -> Problem:
        gradient, weight = self._operands(random, self.channels, 3)
        of_images, of_channels = self._picks(random, self.images)
        operands = (self._tiled(gradient, of_images), self._tiled(weight.swapaxes(0, 1), None, of_channels))
        answer = _correlate(gradient, weight[:, :, ::-1, ::-1])
        return self._problem(operators.convolution_input_gradient, operands, answer, of_images, of_channels)

    def weight_gradient(self, random: np.random.Generator) -> Problem:
        images, gradient = self._operands(random, self.images, _SIDE)
        of_channels, of_filters = self._picks(random, self.channels)
        operands = (
            self._tiled(images.swapaxes(0, 1), None, of_channels),
            self._tiled(gradient.swapaxes(0, 1), None, of_filters),
        )
        sums = [np.einsum("cnhw,fnhw->fc", window, gradient) for window in _windows(images)]
        answer = np.stack(sums, -1).reshape(_SPARSE_SLICES, _DENSE_SLICES, 3, 3)
        return self._problem(operators.convolution_weight_gradient, operands, answer, of_filters, of_channels)

    def _operands(self, random: np.random.Generator, summed: int, side: int) -> tuple[Integers, Integers]:
        """Draw a dense operand, and one with so few entries in each slice that no sum can pass the bound."""
        bits = self.bound // 4
        shapes = (_DENSE_SLICES, summed, _SIDE, _SIDE), (_SPARSE_SLICES, summed * side * side)
        dense, sparse = (magnitudes(random, bits, shape) * signs(random, shape) for shape in shapes)
        sparse = thinned(random, sparse, (2**self.bound - 1) // (2**bits - 1) ** 2)
        return dense, sparse.reshape(_SPARSE_SLICES, summed, side, side)

    def _picks(self, random: np.random.Generator, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return picks(random, _DENSE_SLICES, count), picks(random, _SPARSE_SLICES, self.channels)

    def _tiled(self, integers: Integers, *chosen: torch.Tensor | None) -> Tiled:
        return Tiled(floats(integers, self.format.dtype), chosen, self.layout)

    def _problem(
        self, operator: Operator, operands: tuple[Tiled, ...], answer: Integers, *chosen: torch.Tensor
    ) -> Problem:
        flops = 2 * self.images * self.channels**2 * _SIDE**2 * len(_SHIFTS)
        return Problem(
            operator, operands, self._tiled(answer, *chosen), rounding=2**self.bound * _ROUNDING, flops=flops
        )


def _windows(images: Integers) -> list[Integers]:
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return [padded[:, :, row : row + _SIDE, column : column + _SIDE] for row, column in _SHIFTS]


def _correlate(images: Integers, weight: Integers) -> Integers:
    parts = zip(_windows(images), _SHIFTS, strict=True)
    terms = [np.einsum("nchw,fc->nfhw", window, weight[:, :, row, column]) for window, (row, column) in parts]
    total: Integers = np.sum(terms, axis=0)
    return total


def convolution_cases(device: torch.device) -> Iterator[Case]:
    images, channels = (6, 32) if device.type == "cpu" else (256, 512)
    for each in (FP32, TF32, BF16, FP16):
        convolution = Convolution(each, images, channels, "contiguous" if each is FP32 else "channels_last")
        unsupported = why_unsupported(each.name, device)
        for draw in (convolution.forward, convolution.input_gradient, convolution.weight_gradient):
            variant = draw.__name__.replace("_", " ")
            yield Case("convolution", each.name, variant, draw, convolution.bound, 0.5, _TRANSFORMS, unsupported)
