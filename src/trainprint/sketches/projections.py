"""The sketches of one tensor. Each is a few dozen fp64 numbers, whose difference estimates that of two tensors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trainprint.core.ladder import COLUMN_FREQUENCIES, PERIOD, POOLED_SIZE, ROW_FREQUENCIES, SKETCH_SIZE

_CHUNK_ELEMENTS = 1 << 19
_SIGNED_ROWS = 4096
_MIN_CHANNELS = 32
# Attention masks hold the lowest number of their dtype, which means the same in each.
_AS_INFINITE = 1e30


@dataclass
class Projection:
    values: torch.Tensor
    squares: float
    """The sum of the squares of the elements."""
    rows: int
    columns: int
    total: float = 0.0
    pooled: torch.Tensor | None = None
    is_finite: bool = True


def project_parameter(local: torch.Tensor, shape: Sequence[int], offsets: Sequence[int]) -> Projection:
    """Take the Fourier coefficients, at fixed random frequencies, of the part of a tensor that starts at `offsets`.

    Parts add up. Moving a part by some rows or columns only turns each coefficient by a known angle, so the sketch of
    a fused matrix can be computed later from those of its pieces.
    """
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    split = len(axes) - 1 if len(axes) in (2, 3) else 1
    row_axes, column_axes = axes[:split], axes[split:]
    rows, columns = (_positions(each, local, shape, offsets) for each in (row_axes, column_axes))
    row_frequencies, column_frequencies = torch.tensor([ROW_FREQUENCIES, COLUMN_FREQUENCIES], device=local.device)
    right = torch.view_as_real(_waves(columns, column_frequencies)).flatten(1)
    coefficients = torch.zeros(len(row_frequencies), dtype=torch.complex128, device=local.device)
    squares, total = torch.zeros(2, dtype=torch.float64, device=local.device)
    # A shard of a dimension of size one may be empty.
    matrix = local.reshape(len(rows), len(columns)) if local.numel() else local.new_empty(0, len(columns))
    step = _rows_per_chunk(len(columns))
    for start in range(0, len(matrix), step):
        chunk = matrix[start : start + step].double()
        product = torch.view_as_complex((chunk @ right).unflatten(1, (-1, 2)))
        coefficients += (product * _waves(rows[start : start + step], row_frequencies)).sum(0)
        squares, total = squares + torch.linalg.vector_norm(chunk) ** 2, total + chunk.sum()
    values = torch.view_as_real(coefficients).flatten().cpu() / math.sqrt(len(row_frequencies))
    row_count, column_count = (math.prod(shape[axis] for axis in each) for each in (row_axes, column_axes))
    return Projection(values, float(squares), row_count, column_count, float(total), is_finite=math.isfinite(squares))


def project_activation(tensor: torch.Tensor) -> Projection:
    """Take the products u'Xv with random signs u and v, and a pooled sketch that ignores the order of the rows.

    Pooled sketches add up over micro-batches and ranks, however the samples were dealt out.
    """
    matrix = tensor.reshape(-1, _activation_columns(tensor.shape))
    rows, columns = matrix.shape
    right, left = _signs(columns, 1, matrix.device), _signs(_SIGNED_ROWS, 2, matrix.device)
    values, pooled = (right.new_zeros(size) for size in (SKETCH_SIZE, POOLED_SIZE))
    squares, total, is_finite = 0.0, 0.0, True
    step = min(_SIGNED_ROWS, _rows_per_chunk(columns))
    chunk_signs = _signs(math.ceil(rows / step), 3, matrix.device)
    for number, part in enumerate(matrix.split(step)):
        chunk = part.double()
        lengths = torch.linalg.vector_norm(chunk, dim=1, keepdim=True)
        if not lengths.max() < _AS_INFINITE:
            is_finite = is_finite and not chunk.isnan().any()
            chunk = torch.where(chunk.abs() < _AS_INFINITE, chunk, chunk.sign())
            lengths = torch.linalg.vector_norm(chunk, dim=1, keepdim=True)
        product = chunk @ right
        values += (product * left[: len(chunk)]).sum(0) * chunk_signs[number]
        first, second = product.split(POOLED_SIZE, dim=1)
        # The second factor keeps rows that sum to zero, as they do after batch norm, from cancelling.
        pooled += (first * (1 + second / (lengths + (lengths == 0)))).sum(0)
        squares, total = squares + float(lengths.square().sum()), total + float(chunk.sum())
    return Projection(values.cpu() / math.sqrt(SKETCH_SIZE), squares, rows, columns, total, pooled.cpu(), is_finite)


def signs_of_call(number: int) -> torch.Tensor:
    """Return the signs that keep the errors of several calls or ranks from cancelling when their sketches are added."""
    return _hashed_signs(torch.tensor([number]), 4)[0]


def _activation_columns(shape: Sequence[int]) -> int:
    """A row is one token's features. An image's last dimension is often short, so it takes in those before it."""
    if len(shape) < 2:
        return 1
    columns, *others = reversed(shape[1:])
    for size in others if len(shape) > 3 else ():
        columns *= size if columns < _MIN_CHANNELS else 1
    return columns


def _rows_per_chunk(columns: int) -> int:
    return max(1, _CHUNK_ELEMENTS // max(columns, SKETCH_SIZE))


def _positions(axes: list[int], local: torch.Tensor, shape: Sequence[int], offsets: Sequence[int]) -> torch.Tensor:
    """Number the part's elements along these axes, as they are numbered in the whole tensor."""
    positions = torch.zeros(1, dtype=torch.int64, device=local.device)
    for axis in axes:
        along = torch.arange(local.shape[axis], device=local.device) + offsets[axis]
        positions = (positions[:, None] * shape[axis] + along).flatten()
    return positions


def _waves(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    # The angle is reduced in integers, so that it is as exact in the last row as in the first.
    angles = (positions[:, None] % PERIOD * frequencies % PERIOD).double() * (2 * math.pi / PERIOD)
    return torch.complex(angles.cos(), angles.sin())


@functools.lru_cache(maxsize=32)
def _signs(count: int, stream: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return _hashed_signs(torch.arange(count, device=device), stream)


def _hashed_signs(positions: torch.Tensor, stream: int) -> torch.Tensor:
    """Draw signs by integer arithmetic, which is the same on every device and leaves the generators alone."""
    mixed = positions[:, None] * SKETCH_SIZE + torch.arange(SKETCH_SIZE, device=positions.device) + (stream << 28)
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 16)) & 0xFFFFFFFF) * 0x45D9F3B & 0xFFFFFFFF
    return (mixed >> 31).double() * 2 - 1
