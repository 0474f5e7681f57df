"""Checks that two trainings start alike. If they do not, no later difference says anything."""

import math

from trainprint.core.diff_result import Diff, TensorError
from trainprint.core.places import WHOLE_MODEL
from trainprint.core.text import counted
from trainprint.diffing import wording
from trainprint.diffing.distance import last_bits, length, norm_of, pooled_distance, relative, relative_error
from trainprint.diffing.measures import activation_pairs, module_of
from trainprint.diffing.pairing import Pair, Pairing
from trainprint.store.sketches import Sketches


def refuse_unlike_trainings(natives: tuple[Sketches, Sketches], pairing: Pairing) -> Diff | None:
    """Return the answer for two sides whose steps cannot be compared, or None if they can."""
    if unreadable := [name for side in natives for name in side.unreadable]:
        return Diff("inconclusive", f"The gradient of '{unreadable[0]}' is of a kind that cannot be sketched.")
    if natives[0].flat_shards != natives[1].flat_shards:
        return Diff("inconclusive", wording.FLAT_SHARDS)
    # Weights that start as all zeros or all ones pair up between any two models.
    paired, restarted = (_random_elements(pairs) for pairs in (pairing.pairs, pairing.other_start))
    lone = max(sum(each.size for each in side if each.start.kind == "weight") for side in pairing.unpaired)
    if restarted > paired and restarted >= lone:
        name = next(pair[1].name for pair in pairing.other_start if _random_elements([pair]))
        reason = f"The two sides start from other weights, '{name}' among them. {wording.SAME_START}"
        return Diff("inconclusive", reason)
    if lone > paired and not (lone < sum(pair[0].pieces[0].size for pair in pairing.pairs) and not paired):
        reason = "These are unrelated trainings: most of their weights have no counterpart with the same first values."
        return Diff("inconclusive", f"{reason} If they are one model: {wording.SAME_START.lower()}")
    if natives[0].optimizers != natives[1].optimizers:
        counts = f"{counted(natives[0].optimizers, 'optimizer')}, and the other {natives[1].optimizers}"
        return Diff("inconclusive", f"One side steps {counts}, so their steps cannot be lined up.")
    if pair := next((each for each in pairing.other_start if each[1].pieces[0].start.kind == "weight"), None):
        one, other = (joined.pieces[0].values for joined in pair)
        start = pair[1].pieces[0].start
        error, module = relative_error(one, other), module_of(start) or WHOLE_MODEL
        first = TensorError(start.step, "weight", start.name, module, error, last_bits(one, other), "native")
        reason = f"Most weights start alike, but '{start.name}' differs by {error:.1e} before the first step."
        return Diff("different", f"{reason} If that is meant, load the same weights in both.", first)
    return None


def weight_start_error(wide: tuple[Sketches, Sketches], pairing: Pairing) -> float:
    """Return how far apart the first weights are in fp64, or infinity where rounding cannot explain that."""
    errors = [0.0]
    for pair in pairing.pairs:
        starts = (joined.start_in(side) for joined, side in zip(pair, wide, strict=True))
        error, limit = relative_error(*starts), last_bits(*(joined.pieces[0].values for joined in pair))
        if error <= limit:
            errors.append(error)
        elif pair[0].pieces[0].start.kind == "weight":
            return math.inf
    return max(errors)


def data_start_error(wide: tuple[Sketches, Sketches], pairing: Pairing, first_step: int) -> float:
    """Return how far apart the first inputs are in fp64. Inputs that differ by more than rounding do not count."""
    errors = [0.0]
    for one_key, other_key in activation_pairs(wide, pairing):
        one, other = wide[0].rows[one_key], wide[1].rows[other_key]
        if other_key.kind == "output":
            break
        if other.is_outermost and other_key.step == first_step:
            error = relative(pooled_distance(one, other), length(one.pooled))
            if error <= last_bits(one, other):
                errors.append(error)
    return max(errors)


def _random_elements(pairs: list[Pair]) -> int:
    """Count the elements of those weights that do not start with one value throughout."""
    starts = [piece.values for pair in pairs for piece in pair[0].pieces if piece.start.kind == "weight"]
    sizes = [each.rows * each.columns for each in starts]
    return sum(
        size
        for size, each in zip(sizes, starts, strict=True)
        if not math.isclose(abs(each.total), norm_of(each) * math.sqrt(size))
    )
