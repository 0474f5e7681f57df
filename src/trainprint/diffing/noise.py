"""Measures what rounding does to each tensor of a training, from runs of it with noise in the weights and gradients."""

import math
import statistics

from trainprint.core.errors import EvidenceError
from trainprint.core.ladder import ROUNDING
from trainprint.diffing.distance import (
    distance,
    midpoint,
    norm_of,
    pooled_distance,
    relative,
    relative_error,
    zeros_like,
)
from trainprint.store.sketches import Key, Noise, NoiseSize, Sketch, Sketches

FP64_NOISE = 2.0**-40
"""It is small enough to flip no gate, so that its effect can be scaled up."""
FP64_UNIT = 2.0**-27
"""The rounding that the fp64 rung allows for. A constant that only one side has rounded to fp32 is no bug."""
_MAGNIFICATION = 64
_MAX_MAGNIFIED_NOISE = 2.0**-6
_MAX_FP64_RESPONSE = 1e-5
_UNREPEATABLE = (
    "it does not repeat, so rounding cannot be measured on it. 'trainprint audit' finds out why. A script that resumes "
    "from its own checkpoint should write to {run_dir}"
)


def native_noise_size(precision: str) -> float:
    """Return the size of the noise to add. It exceeds rounding, so that it flips any gate that rounding could."""
    return max(ROUNDING[precision], min(ROUNDING[precision] * _MAGNIFICATION, _MAX_MAGNIFIED_NOISE))


def native_noise(plain: Sketches, plus: Sketches, minus: Sketches, precision: str, first_step: int) -> Noise:
    """Combine two runs with opposite noise.

    Half their difference is the smooth response, which is scaled down to the size of rounding. What moved both the same
    way is real rounding and flipped gates, and stays as it is. From the first update on, nothing is scaled down, since
    an optimizer such as Adam does not respond in proportion.
    """
    size = native_noise_size(precision)
    _require_same_start(plain, plus, size)
    shrink = ROUNDING[precision] / size / 2
    noise = {}
    for key, base in _with_absent_rows(plain, plus, minus).items():
        up, down = _row(plus, key, base), _row(minus, key, base)
        if up is None or down is None:
            noise[key] = NoiseSize(math.inf, math.inf)
        elif key.step <= first_step and key.kind != "update":
            smooth, rest = _distances(up, down), _distances(midpoint(up, down), base)
            noise[key] = NoiseSize(smooth.values * shrink + rest.values, smooth.pooled * shrink + rest.pooled)
        else:
            noise[key] = NoiseSize(*map(max, _distances(up, base), _distances(down, base)))
    return noise


def fp64_noise(plain: Sketches, noisy: Sketches, first_step: int) -> Noise:
    _require_same_start(plain, noisy, FP64_NOISE)
    rows = _with_absent_rows(plain, noisy)
    noise = {key: NoiseSize(math.inf, math.inf) for key in rows}
    for key, base in rows.items():
        if other := _row(noisy, key, base):
            noise[key] = NoiseSize(*(size * FP64_UNIT / FP64_NOISE for size in _distances(other, base)))
    first = [key for key in rows if key.step == first_step and key.kind in ("gradient", "output")]
    responses = [relative(noise[key].values * FP64_NOISE / FP64_UNIT, norm_of(rows[key])) for key in first]
    if responses and statistics.median(responses) > _MAX_FP64_RESPONSE:
        raise EvidenceError(_UNREPEATABLE)
    return noise


def _require_same_start(plain: Sketches, noisy: Sketches, size: float) -> None:
    """A training that starts from other weights or data each time would get a tolerance that passes anything."""
    data = next((key for key, sketch in plain.rows.items() if key.kind == "input" and sketch.is_outermost), None)
    for key, base in plain.rows.items():
        if key.kind == "weight" or key == data:
            other = noisy.rows.get(key)
            if other and base.is_finite and relative_error(base, other) > 16 * size:
                raise EvidenceError(_UNREPEATABLE)


def _with_absent_rows(plain: Sketches, *noisy: Sketches) -> dict[Key, Sketch]:
    """A tensor that only the noise gave a gradient or an update, as in an expert that it sent a token to, has noise."""
    rows = {key: sketch for key, sketch in plain.rows.items() if key.kind not in ("weight", "buffer")}
    for other in noisy:
        rows |= {key: zeros_like(each) for key, each in other.rows.items() if key not in plain.rows and not key.call}
    return rows


def _row(sketches: Sketches, key: Key, like: Sketch) -> Sketch | None:
    return sketches.rows.get(key) or (None if key.call else zeros_like(like))


def _distances(one: Sketch, other: Sketch) -> NoiseSize:
    return NoiseSize(distance(one, other), pooled_distance(one, other))
