"""Each paired tensor's error between the two sides on one rung, with the tolerance that the measured noise gives it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from trainprint.core.ladder import ROUNDING, precision_of
from trainprint.diffing.distance import distance, length, norm_of, pooled_distance, relative, relative_error
from trainprint.diffing.pairing import Pair, Pairing, module_names
from trainprint.store.sketches import Key, Noise, NoiseSize, Sketch, Sketches

MARGIN = 4
"""An error counts once it is this many times the measured noise."""
# The noise of a tensor with a few elements is one sample of few, and may be small by chance.
_FEW_ELEMENTS = 16


@dataclass(frozen=True)
class Measure:
    key: Key
    """The second side's. For fused tensors, it is that of the first piece."""
    name: str
    error: float
    tolerance: float
    sketches: tuple[Sketch, Sketch] = field(repr=False)
    is_pooled: bool = False

    @property
    def exceeds(self) -> bool:
        return self.error > self.tolerance

    @property
    def is_finite(self) -> bool:
        return self.sketches[0].is_finite and self.sketches[1].is_finite

    @property
    def has_other_draws(self) -> bool:
        one, other = (sketch.draws for sketch in self.sketches)
        return bool(one and other and one != other)


@dataclass(frozen=True)
class Yardstick:
    noise: Noise
    side: int
    """The side on which the noise was measured."""
    unit: float
    """The relative size of one rounding. No noise counts as smaller."""


@dataclass(frozen=True)
class StepMeasures:
    step: int
    forward: list[Measure]
    """In the order of execution."""
    gradients: list[Measure]
    """In the order of the backward pass."""
    updates: list[Measure]
    evaluation: list[Measure]

    @property
    def all(self) -> list[Measure]:
        return [*self.forward, *self.gradients, *self.updates, *self.evaluation]


@dataclass(frozen=True)
class RungPair:
    """Both sides' sketches of one rung."""

    sides: tuple[Sketches, Sketches]
    pairing: Pairing
    yardstick: Yardstick
    by_position: Collection[Key] = ()
    """These activations are never compared as pooled."""
    in_fp64: tuple[Sketches, Sketches] | None = None
    """The same sides on the fp64 rung, if this is the native one."""

    def measure(self, steps: Collection[int]) -> list[StepMeasures]:
        activations: dict[tuple[int, bool], list[Measure]] = defaultdict(list)
        for one, other in activation_pairs(self.sides, self.pairing):
            if other.step in steps:
                activations[other.step, other.is_evaluation].append(self._activation(one, other))
        pairs = [*self.pairing.pairs, *self.pairing.other_start]
        ends = {key.name: position for position, key in enumerate(self.sides[1].rows) if key.kind == "output"}
        backward = sorted(pairs, key=lambda pair: ends.get(module_of(pair[1].pieces[0].start), math.inf))[::-1]
        measured = [
            StepMeasures(
                step,
                activations[step, False],
                self._parameters(backward, step, "gradient"),
                self._parameters(pairs, step, "update"),
                activations[step, True],
            )
            for step in sorted(steps)
        ]
        return _without_moved_updates(measured)

    def _activation(self, *keys: Key) -> Measure:
        one, other = (side.rows[key] for side, key in zip(self.sides, keys, strict=True))
        yardstick, key = self.yardstick, keys[1]
        noise = yardstick.noise.get(keys[yardstick.side], NoiseSize(0.0))
        norms = length(one.pooled), length(other.pooled)
        error = relative(pooled_distance(one, other), *norms)
        tolerance = _margin(one.columns) * max(relative(noise.pooled, *norms), yardstick.unit)
        pooled = Measure(key, key.name, error, tolerance, (one, other), is_pooled=True)
        if (one.rows, one.parts) != (other.rows, other.parts) or not (len(one.values) and len(other.values)):
            return pooled
        norms = norm_of(one), norm_of(other)
        tolerance = _margin(one.rows * one.columns) * max(relative(noise.values, *norms), yardstick.unit)
        exact = Measure(key, key.name, relative(distance(one, other), *norms), tolerance, (one, other))
        # The same rows in another order are no difference.
        return pooled if exact.exceeds and not pooled.exceeds and key not in self.by_position else exact

    def _parameters(self, pairs: list[Pair], step: int, kind: str) -> list[Measure]:
        yardstick, found = self.yardstick, []
        for pair in pairs:
            if any(
                key in side.rows
                for side, joined in zip(self.sides, pair, strict=True)
                for key in joined.keys(step, kind)
            ):
                one, other = (joined.sketch_in(side, step, kind) for side, joined in zip(self.sides, pair, strict=True))
                sizes = (yardstick.noise.get(key, NoiseSize(0.0)) for key in pair[yardstick.side].keys(step, kind))
                found.append((pair, one, other, math.hypot(*(size.values for size in sizes))))
        # The step's typical noise is a floor, for a tensor that the noise happened to leave still.
        per_element = _typical([noise / math.sqrt(one.rows * one.columns) for _, one, _, noise in found])
        per_norm = _typical([relative(noise, norm_of(one), norm_of(other)) for _, one, other, noise in found])
        shared = [self._shared_error(pair, step, kind) for pair, *_ in found]
        # Where most tensors are far from fp64, that rung has gone another way, and says nothing about rounding.
        if _typical(shared) > MARGIN * max(per_norm, yardstick.unit):
            shared = [0.0] * len(found)
        measures = []
        for (pair, one, other, noise), shared_error in zip(found, shared, strict=True):
            count, norms = one.rows * one.columns, (norm_of(one), norm_of(other))
            rounding = max(ROUNDING[precision_of(each.dtype)] for each in (one, other))
            noise = max(noise, per_element * math.sqrt(count), max(one.weight_norm, other.weight_norm) * rounding)
            tolerance = _margin(count) * max(relative(noise, *norms), per_norm, shared_error, yardstick.unit)
            key = pair[1].keys(step, kind)[0]
            measures.append(Measure(key, pair[1].name, relative(distance(one, other), *norms), tolerance, (one, other)))
        return measures

    def _shared_error(self, pair: Pair, step: int, kind: str) -> float:
        """Return the smaller of the two sides' errors against their own fp64 results.

        Noise does not show a bias, such as that of a long sum in bf16, and a bias that both sides have is no change.
        """
        if self.in_fp64 is None:
            return 0.0
        error = min(
            relative_error(joined.sketch_in(wide, step, kind), joined.sketch_in(native, step, kind))
            for joined, native, wide in zip(pair, self.sides, self.in_fp64, strict=True)
        )
        return error if math.isfinite(error) else 0.0


def _without_moved_updates(steps: list[StepMeasures]) -> list[StepMeasures]:
    """Leave out the updates of an untrained tensor, such as an EMA copy, if they differ but add up to the same.

    One side may make them just before a step ends, and the other just after.
    """
    trained = {each.name for step in steps for each in step.gradients}
    updates: dict[str, list[Measure]] = defaultdict(list)
    for each in (each for step in steps for each in step.updates if each.name not in trained):
        updates[each.name].append(each)
    moved = {name for name, own in updates.items() if any(each.exceeds for each in own) and _add_up_alike(own)}
    return [replace(step, updates=[each for each in step.updates if each.name not in moved]) for step in steps]


def _add_up_alike(updates: list[Measure]) -> bool:
    difference = np.sum([each.sketches[0].values - each.sketches[1].values for each in updates], axis=0)
    allowed = sum(each.tolerance * (norm_of(each.sketches[0]) or norm_of(each.sketches[1])) for each in updates)
    return length(difference) <= allowed < math.inf


def activation_pairs(sides: tuple[Sketches, Sketches], pairing: Pairing) -> Iterator[tuple[Key, Key]]:
    rename = module_names(pairing)
    for key in sides[1].rows:
        if key.call and (twin := key._replace(name=rename(key.name))) in sides[0].rows:
            yield twin, key


def module_of(key: Key) -> str:
    return key.name if key.call else key.name.rpartition(".")[0]


def typical_tolerance(measures: list[Measure]) -> float | None:
    return statistics.median(each.tolerance for each in measures) if measures else None


def _margin(elements: int) -> float:
    return MARGIN * (1 + (_FEW_ELEMENTS / 2 / elements) ** 2)


def _typical(sizes: list[float]) -> float:
    return statistics.median([size for size in sizes if math.isfinite(size)] or [0.0])
