"""Finds out whether the two sides were given the same samples in a step, and whether they padded them alike."""

import math
from collections import defaultdict
from dataclasses import dataclass

from trainprint.diffing.distance import last_bits, length, norm_of, pooled_distance, relative
from trainprint.diffing.measures import Measure
from trainprint.store.sketches import Key, Sketch, Sketches


@dataclass(frozen=True)
class Batches:
    other_samples: Measure | None = None
    """The second side's input, if the first side was given nothing like it."""
    is_padded_otherwise: bool = False
    """The samples are the same, but their padding is not, as when each micro-batch is padded to its longest sample."""


@dataclass(frozen=True)
class _Input:
    """One argument of the model, over all its calls and ranks in a step. It has a sketch for each length of row."""

    sketches: dict[Key, Sketch]

    @property
    def elements(self) -> int:
        return sum(each.rows * each.columns for each in self.sketches.values())

    @property
    def total(self) -> float:
        return sum(each.total for each in self.sketches.values())

    @property
    def squares(self) -> float:
        return sum(norm_of(each) ** 2 for each in self.sketches.values())


def compare_batches(sides: tuple[Sketches, Sketches], step: int, *, is_evaluation: bool = False) -> Batches:
    offered, inputs = (_inputs(side, step, is_evaluation) for side in sides)
    if not inputs or not offered:
        return Batches()
    model = next(iter(inputs))[0]
    neighbours = [_inputs(sides[1], step + offset, is_evaluation) for offset in (-1, 1)]

    # Masks and positions are often the same in every step, and so say nothing about the samples.
    def varies(place: tuple[str, int, int]) -> bool:
        return any(place in other and _mean_error(other[place], inputs[place]) > 0 for other in neighbours)

    places = [place for place in inputs if place[0] == model]
    batch = inputs[max(places, key=lambda place: (varies(place), inputs[place].squares))]
    error = min(_mean_error(each, batch) for each in offered.values())
    if error == 0:
        return Batches()
    if twin := next((each for each in offered.values() if _differs_by_padding(each, batch)), None):
        is_only_reshaped = twin.elements == batch.elements and len(twin.sketches) == len(batch.sketches) == 1
        if not is_only_reshaped:
            return Batches(is_padded_otherwise=True)
        # The same elements in rows of the same length are other samples, such as shuffled tokens.
        if math.isinf(_mean_error(twin, batch)):
            return Batches()
    key, sketch = next(iter(batch.sketches.items()))
    return Batches(Measure(key, key.name, min(error, 1.0), last_bits(sketch), (sketch, sketch)))


def _inputs(side: Sketches, step: int, is_evaluation: bool) -> dict[tuple[str, int, int], _Input]:
    found: dict[tuple[str, int, int], dict[Key, Sketch]] = defaultdict(dict)
    for key, sketch in side.rows.items():
        if (key.step, key.kind, key.is_evaluation) == (step, "input", is_evaluation) and sketch.is_outermost:
            found[key.name, key.call, key.slot][key] = sketch
    return {place: _Input(sketches) for place, sketches in found.items()}


def _mean_error(one: _Input, other: _Input) -> float:
    """Return how far the means over the rows differ, or 0 within rounding. Rows of other lengths give infinity."""
    left, right = ({each.columns: each for each in side.sketches.values()} for side in (one, other))
    if left.keys() != right.keys():
        return math.inf
    pairs = [(left[width], right[width]) for width in left]
    error = max(relative(pooled_distance(*pair), *(length(each.pooled) for each in pair)) for pair in pairs)
    return 0.0 if error <= last_bits(*pairs[0]) else error


def _differs_by_padding(one: _Input, other: _Input) -> bool:
    """If the elements that one input has more of all hold one value, their number and sum give their squares."""
    count, total, squares = one.elements - other.elements, one.total - other.total, one.squares - other.squares
    allowed = last_bits(*one.sketches.values(), *other.sketches.values()) * min(one.squares, other.squares)
    if count == 0:
        return abs(squares) <= allowed and total**2 / one.elements <= allowed
    return abs(squares - total**2 / count) <= allowed
