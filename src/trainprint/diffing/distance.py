"""Estimates the norm of a tensor, or of the difference of two, from sketches."""

import math
from dataclasses import replace

import numpy as np

from trainprint.core.ladder import ROUNDING, precision_of
from trainprint.store.sketches import Sketch

# Two ways to draw or compute one number may differ in its last few bits.
_LAST_BITS = 8


def length(vector: np.ndarray) -> float:
    return math.sqrt(vector @ vector)


def norm_of(sketch: Sketch) -> float:
    if sketch.norm is not None:
        return sketch.norm
    return max(length(sketch.values), abs(sketch.total) / math.sqrt(sketch.rows * sketch.columns))


def distance(one: Sketch, other: Sketch) -> float:
    """Estimate the norm of the difference. The exact sums and norms bound it from below."""
    by_total = abs(one.total - other.total) / math.sqrt(one.rows * one.columns)
    by_norm = 0.0 if one.norm is None or other.norm is None else abs(one.norm - other.norm)
    estimate = max(length(one.values - other.values), by_total, by_norm)
    return estimate if one.is_finite and other.is_finite and math.isfinite(estimate) else math.inf


def pooled_distance(one: Sketch, other: Sketch) -> float:
    return length(one.pooled - other.pooled) if one.is_finite and other.is_finite else math.inf


def relative(size: float, *norms: float) -> float:
    """Divide by the first norm that is not zero."""
    norm = next((each for each in norms if 0 < each < math.inf), None)
    return size / norm if norm else math.inf if size else 0.0


def relative_error(one: Sketch, other: Sketch) -> float:
    return relative(distance(one, other), norm_of(one), norm_of(other))


def last_bits(*sketches: Sketch) -> float:
    """Return the relative error that the last bits of the coarser dtype amount to. fp64 data may come from fp32."""
    return _LAST_BITS * max(ROUNDING["fp32"], *(ROUNDING[precision_of(each.dtype)] for each in sketches))


def zeros_like(sketch: Sketch) -> Sketch:
    return replace(sketch, values=np.zeros_like(sketch.values), norm=0.0, total=0.0, is_finite=True, draws="")


def midpoint(one: Sketch, other: Sketch) -> Sketch:
    return replace(
        one,
        values=(one.values + other.values) / 2,
        pooled=(one.pooled + other.pooled) / 2,
        total=(one.total + other.total) / 2,
        norm=None,
        is_finite=one.is_finite and other.is_finite,
    )
