"""Says how the batches of two runs are related: other samples, or the same ones reordered, shifted or split."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from trainprint.comparison.trace import Trace
from trainprint.core.places import Divergence
from trainprint.core.step_settings import SAMPLES

_MAX_BATCHES = 4096
_MAX_SHIFTS_TRIED = 64
_CHECKSUM_CHARACTERS = 8
_PLURALS = {"batch": "batches", "sample": "samples"}


@dataclass
class _Stream:
    """A run's batches or samples in order. Those from `start` on are of the step that differs, or later."""

    items: list[Hashable] = field(default_factory=list)
    start: int = 0

    @property
    def rest(self) -> list[Hashable]:
        return self.items[self.start :]


def how_batches_differ(expected: Trace, actual: Trace, place: Divergence) -> str | None:
    """Return None where the traces do not tell, or where a single element differs."""
    traces = (expected, actual)
    if place.index is not None or any(trace.run.workload.every > 1 for trace in traces):
        return None
    (one, size), (other, other_size) = (_batches(trace, place) for trace in traces)
    # If this step's training batches agree, the difference lies in an evaluation.
    if not (size and other_size) or one.rest[: len(size)] == other.rest[: len(other_size)]:
        return None
    if words := _rearranged(one, other, "batch"):
        return words
    own, others = (_samples(trace, place) for trace in traces)
    count = min(len(own.rest), len(others.rest))
    if count and own.rest[:count] == others.rest[:count] and size != other_size:
        sizes = f"{_format_sizes(size)} in the first run, and {_format_sizes(other_size)} in the second"
        return f"the runs have the same samples in the same order, split otherwise: this step has {sizes}"
    if own.rest[:count] == others.rest[:count]:
        return _overlap(one, other, "batch")
    return _rearranged(own, others, "sample") or _overlap(own, others, "sample")


def _batches(trace: Trace, place: Divergence) -> tuple[_Stream, list[int]]:
    """Return the digests of the input that differs, and the size of each of its batches at that step."""
    stream, sizes = _Stream(), []
    for step, rows in trace.steps(place.rank):
        if len(stream.items) - stream.start >= _MAX_BATCHES:
            break
        # An evaluation's inputs come after the step's gradients.
        gradients = np.flatnonzero(pc.equal(rows["kind"], "gradient").to_numpy())
        rows = rows.slice(0, gradients[-1]) if len(gradients) else rows
        rows = rows.filter(pc.and_(pc.equal(rows["kind"], "input"), pc.equal(rows["tensor"], place.tensor)))
        stream.items += rows["digest"].to_pylist()
        if step < place.step:
            stream.start = len(stream.items)
        elif step == place.step:
            sizes = [shape[0] if shape else 1 for shape in rows["shape"].to_pylist()]
    return stream, sizes


def _samples(trace: Trace, place: Divergence) -> _Stream:
    stream = _Stream()
    for row in trace.step_settings(place.rank).to_pylist():
        if row["setting"] == f"{SAMPLES}.{place.tensor}":
            text = row["value"].strip('"')
            stream.items += [text[at : at + _CHECKSUM_CHARACTERS] for at in range(0, len(text), _CHECKSUM_CHARACTERS)]
            if row["step"] < place.step:
                stream.start = len(stream.items)
    return stream


def _rearranged(one: _Stream, other: _Stream, noun: str) -> str | None:
    same = f"the runs have the same {_PLURALS[noun]}"
    count, balanced = min(len(one.rest), len(other.rest)), _longest_reordered_prefix(one.rest, other.rest)
    shifts = [sign * shift for sign, shift in ((1, _shift(one, other)), (-1, _shift(other, one))) if shift]
    if shifts:
        shift = min(shifts, key=abs)
        order = " in another order" if balanced == count else ""
        distance = f"{abs(shift):,} {noun if abs(shift) == 1 else _PLURALS[noun]}"
        return f"{same}{order}, shifted: the second is {distance} {'ahead of' if shift > 0 else 'behind'} the first"
    if 2 * balanced >= count:
        return f"{same} in another order" + ("" if balanced == count else f", for the next {balanced:,}")
    return None


def _longest_reordered_prefix(one: list[Hashable], other: list[Hashable]) -> int:
    surplus: Counter[Hashable] = Counter()
    unmatched, longest, has_differed = 0, 0, False
    for length, (own, others) in enumerate(zip(one, other, strict=False), 1):
        for item, change in ((own, 1), (others, -1)):
            unmatched += abs(surplus[item] + change) - abs(surplus[item])
            surplus[item] += change
        has_differed |= own != others
        if has_differed and not unmatched:
            longest = length
    return longest


def _shift(one: _Stream, other: _Stream) -> int | None:
    """Return how far from its own place in `one` the rest of `other` is found, if most of it is."""
    wanted = other.rest
    places = [place for place, item in enumerate(one.items) if item == wanted[0] and place != one.start]
    for place in sorted(places, key=lambda place: abs(place - one.start))[:_MAX_SHIFTS_TRIED]:
        found = one.items[place : place + len(wanted)]
        is_enough = len(set(found)) > 1 and 2 * len(found) >= min(len(wanted), len(one.rest))
        if is_enough and found == wanted[: len(found)]:
            return place - one.start
    return None


def _overlap(one: _Stream, other: _Stream, noun: str) -> str:
    count = min(len(one.rest), len(other.rest))
    shared = (Counter(one.rest[:count]) & Counter(other.rest[:count])).total()
    compared = f"the next {count:,} {_PLURALS[noun]}"
    if shared:
        return f"the runs share {shared:,} of {compared}"
    if noun == "batch":
        return "no batch from here on occurs in both runs"
    return f"the runs have other samples, or transform them otherwise, since they share none of {compared}"


def _format_sizes(sizes: list[int]) -> str:
    if len(sizes) == 1:
        return f"one batch of {sizes[0]:,}"
    return f"{len(sizes):,} batches of {' or '.join(f'{size:,}' for size in sorted(set(sizes)))}"
