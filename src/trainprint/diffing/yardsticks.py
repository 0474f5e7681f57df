"""Chooses whose measured noise sets the tolerances of each rung."""

from trainprint.core.ladder import ROUNDING
from trainprint.diffing.distance import norm_of, relative_error
from trainprint.diffing.measures import MARGIN, Yardstick
from trainprint.diffing.noise import FP64_UNIT
from trainprint.diffing.side import Side
from trainprint.store.sketches import NoiseSize

# A gradient below this share of the largest may be rounding noise around zero.
_NEGLIGIBLE = 1e-4


def fp64_yardstick(sides: tuple[Side, Side], start_error: float) -> Yardstick:
    """`start_error` is how far the sides' first weights and data are apart. Where they are, gates may flip."""
    if start_error:
        native = native_yardstick(sides)
        side, scale = sides[native.side], max(1.0, start_error / FP64_UNIT)
        noise = {}
        for key, size in side.noise("fp64").items():
            is_smooth = key.step <= side.run.first_step and key.call and start_error < MARGIN * ROUNDING["fp32"]
            floor = NoiseSize(0.0) if is_smooth else native.noise.get(key, NoiseSize(0.0))
            noise[key] = NoiseSize(max(size.values * scale, floor.values), max(size.pooled * scale, floor.pooled))
        return Yardstick(noise, native.side, FP64_UNIT * scale)
    number = min((0, 1), key=lambda each: (sides[each].run.nonfinite, not sides[each].has_noise("fp64")))
    return Yardstick(sides[number].noise("fp64"), number, FP64_UNIT)


def native_yardstick(sides: tuple[Side, Side]) -> Yardstick:
    """Use the side with the coarser precision or, if they state the same, the more exact one.

    A side that rounds more than it says would otherwise widen its own tolerance.
    """
    units = [ROUNDING[side.precision] for side in sides]
    inexact = less_exact_side(sides)
    number = min(
        (0, 1),
        key=lambda each: (
            sides[each].run.nonfinite,
            -units[each],
            each == inexact,
            not sides[each].has_noise("native"),
        ),
    )
    return Yardstick(sides[number].noise("native"), number, max(units))


def less_exact_side(sides: tuple[Side, Side]) -> int | None:
    """Return the side whose first gradients are clearly further from those in fp64, if there is one."""
    errors = [_error_against_fp64(side) for side in sides]
    return next((each for each in (0, 1) if errors[each] > MARGIN * errors[1 - each] > 0), None)


def _error_against_fp64(side: Side) -> float:
    """Return the largest relative error of the side's first gradients, or 0 if that is not known."""
    native, wide = side.sketches("native").rows, side.sketches("fp64").rows
    keys = [key for key in wide if (key.step, key.kind) == (side.run.first_step, "gradient") and key in native]
    floor = max((norm_of(wide[key]) for key in keys), default=0.0) * _NEGLIGIBLE
    return max((relative_error(wide[key], native[key]) for key in keys if norm_of(wide[key]) > floor), default=0.0)
