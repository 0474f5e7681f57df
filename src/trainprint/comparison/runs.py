"""Compares two runs: whether they have the same bits, where they first differ, and how the difference spread."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from trainprint.comparison.alignment import StepPair, final_pair, step_pairs
from trainprint.comparison.first_difference import FirstDifference, Origin, final_difference, first_difference
from trainprint.comparison.resuming import Renumbered, resume_step, what_was_lost
from trainprint.comparison.trace import Trace
from trainprint.core.places import Divergence, Flip
from trainprint.core.platform import Changes
from trainprint.core.text import counted
from trainprint.store.records import Run
from trainprint.store.references import Reference, opened_run
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace

_ORDINALS = ("first", "second")
_SPREAD_STEPS_IN_FULL = 64
# A norm far below the largest of its kind is rounding noise, and is measured against this share of the largest.
_NORM_FLOOR = 0.01


@dataclass(frozen=True)
class Spread:
    """How many of one step's tensors differ."""

    step: int
    differing: int
    compared: int
    size: float | None
    """The largest relative difference of the loss or a norm. It is None where the step kept neither."""
    loss_size: float | None = None
    norm_size: float | None = None


@dataclass(frozen=True)
class Comparison:
    equal: bool
    reason: str
    changes: Changes
    """The fields of the platform and the workload that differ."""
    divergence: Divergence | None = None
    origin: Origin | None = None
    nonfinite: bool = False
    """Either run has NaN or infinity in its loss or weights. Identical NaNs are equal bits."""
    inputs_equal: bool = True
    """The inputs of every step are equal, and so are the initial weights."""
    size: float | None = None
    """The largest relative difference of a loss or a norm, over all steps."""
    spread: list[Spread] = field(default_factory=list)
    """The steps from the first difference on, for the rank where it began. A long run lists only some."""
    notes: list[str] = field(default_factory=list)
    first_ranks: list[int] = field(default_factory=list)
    """The ranks on which the difference began. Damage inside a collective shows on all its ranks at once."""
    flip: Flip | None = None
    left_out: list[str] = field(default_factory=list)
    """Those of the notes that say what could not be compared."""
    resumed_from: int | None = None
    """The step of one run from which the other goes on."""
    offsets: tuple[int, int] = (0, 0)
    """What was added to the numbers of each run's steps, to line a resumed one up."""

    def to_json(self) -> dict[str, Any]:
        internal = ("first_ranks", "flip", "left_out", "offsets")
        return {name: value for name, value in asdict(self).items() if name not in internal}


@dataclass
class _RankComparison:
    first: FirstDifference | None = None
    compared_steps: int = 0
    inputs_equal: bool = True
    size: float | None = None
    spread: list[Spread] = field(default_factory=list)
    lone_evaluations: list[int] = field(default_factory=list)
    lone_tensors: set[str] = field(default_factory=set)
    """Those in the final state of only one of the runs."""
    lone_activations: set[str] = field(default_factory=set)
    renamed: int = 0


def compare(a: Reference, b: Reference, *, store: str | os.PathLike[str] | None = None) -> Comparison:
    """Compare two runs. Each is an id, a prefix of one, `latest`, `NAME@latest`, `NAME@baseline` or an archive."""
    opened = Store(store)
    with opened_run(opened, a) as first, opened_run(opened, b) as second:
        return compare_lined_up(StoredTrace(*first), StoredTrace(*second))


def compare_stored(store: Store, expected: Run, actual: Run) -> Comparison:
    return compare_runs(StoredTrace(store, expected), StoredTrace(store, actual))


def compare_lined_up(expected: Trace, actual: Trace) -> Comparison:
    """Compare two runs, of which one may have resumed from a checkpoint of the other.

    No verdict does this, since a job that resumes by accident must not pass for the whole training.
    """
    sides, offsets = [expected, actual], [0, 0]
    comparison = compare_runs(*sides)
    rank = comparison.divergence.rank if comparison.divergence else 0
    for resumed in (1, 0) if comparison.origin == "initial_state" else ():
        step = resume_step(sides[1 - resumed], sides[resumed], rank)
        if step == sides[1 - resumed].run.last_step:
            note = f"The {_ORDINALS[resumed]} run starts from the weights that the {_ORDINALS[1 - resumed]} ended with."
            return replace(comparison, notes=[*comparison.notes, note])
        if step is not None:
            offsets[resumed] = step + 1 - sides[resumed].run.first_step
            sides[resumed] = Renumbered(sides[resumed], offsets[resumed])
            comparison = compare_runs(*sides)
            break
    else:
        if comparison.origin == "initial_state" or expected.run.first_step == actual.run.first_step:
            return comparison
    resumed = int(sides[1].run.first_step > sides[0].run.first_step)
    step = sides[resumed].run.first_step - 1
    if not (comparison.equal or comparison.divergence or any(offsets)):
        return comparison
    sentences = [f"The {_ORDINALS[resumed]} run resumes from step {step} of the {_ORDINALS[1 - resumed]}."]
    sentences.append(comparison.reason)
    if comparison.divergence and (
        lost := what_was_lost(sides[1 - resumed], sides[resumed], comparison.divergence.rank)
    ):
        sentences.append(f"The checkpoint did not bring back: {'; '.join(lost)}.")
    return replace(comparison, reason=" ".join(sentences), resumed_from=step, offsets=(offsets[0], offsets[1]))


def compare_runs(expected: Trace, actual: Trace) -> Comparison:
    """Decide whether two runs are equal. Every verdict takes its answer from here."""
    expected.verify()
    actual.verify()
    one, other = expected.run, actual.run
    changes = one.workload.changes_to(other.workload) | one.platform.changes_to(other.platform)
    if one.first_step != other.first_step:
        # The optimizer's settings are read at a run's first step, and a schedule has moved them by a later one.
        changes.pop("optimizer", None)
    nonfinite = one.nonfinite or other.nonfinite
    notes = list(dict.fromkeys([*one.notes, *other.notes]))
    if nonfinite:
        notes.append("There is NaN or infinity in the loss or the weights.")

    numbers = sorted({rank.rank for rank in one.ranks} & {rank.rank for rank in other.ranks})
    ranks = [_compare_rank(expected, actual, number) for number in numbers]
    left_out = _left_out(ranks, one, other)
    unequal = Comparison(False, "", changes, nonfinite=nonfinite, notes=[*notes, *left_out], left_out=left_out)
    if any(rank.first for rank in ranks):
        return _with_difference(unequal, ranks, other)
    if shortfall := _shortfall(one, other):
        return replace(unequal, reason=shortfall)
    if not (one.fingerprint and ranks and all(rank.compared_steps for rank in ranks)):
        return replace(unequal, reason="The runs recorded no step in common, so nothing was compared.")
    if one.fingerprint == other.fingerprint:
        return replace(unequal, equal=True, reason="Every digest is equal.")
    steps = f"from step {max(one.first_step, other.first_step)} to {one.last_step}"
    return replace(unequal, equal=True, reason=f"Every digest that both recorded is equal, {steps}.")


def _left_out(ranks: list[_RankComparison], one: Run, other: Run) -> list[str]:
    notes = []
    if steps := sorted({step for rank in ranks for step in rank.lone_evaluations}):
        where = f"step {steps[0]}" if len(steps) == 1 else f"{len(steps):,} steps, from step {steps[0]} on"
        notes.append(f"Only one of the runs made an evaluation at {where}. That was not compared.")
    if renamed := max((rank.renamed for rank in ranks), default=0):
        notes.append(
            f"The runs have other names for {counted(renamed, 'weight')}, which were paired by their first bits."
        )
    if lone := sorted({name for rank in ranks for name in rank.lone_activations}):
        notes.append(
            f"Only one of the runs recorded '{lone[0]}', so {counted(len(lone), 'activation')} went uncompared."
        )
    if lone := sorted({name for rank in ranks for name in rank.lone_tensors}):
        notes.append(f"Only one of the runs ended with '{lone[0]}', so {len(lone):,} tensors were not compared.")
    older = next((run for run in (one, other) if run.context is None), None)
    if older and any(rank.final_state for rank in (*one.ranks, *other.ranks)):
        notes.append(
            f"The state after the last step, such as an EMA copy, was not compared: run {older.run} is from a release "
            "that did not keep it. To cover it, make a new run the baseline."
        )
    return notes


def _with_difference(comparison: Comparison, ranks: list[_RankComparison], actual: Run) -> Comparison:
    diverged = [(rank.first, rank.spread) for rank in ranks if rank.first]
    earliest, spread = min(diverged, key=lambda pair: pair[0].moment)
    tied = [first.divergence for first, _ in diverged if first.moment == earliest.moment]
    notes = list(comparison.notes)
    if len(hosts := dict.fromkeys(str(each.host) for each in tied)) > 1:
        notes.append(f"It began on {' and '.join(hosts)} at once, so it is not known which is at fault.")
    place = earliest.divergence.describe(with_rank=actual.workload.ranks > 1)
    return replace(
        comparison,
        reason=f"First difference at {place}: {earliest.explanation}.",
        divergence=earliest.divergence,
        origin=earliest.origin,
        inputs_equal=all(rank.inputs_equal for rank in ranks),
        size=max((rank.size for rank in ranks if rank.size is not None), default=None),
        spread=spread,
        notes=notes,
        flip=earliest.flip,
        first_ranks=[each.rank for each in tied],
    )


def _shortfall(one: Run, other: Run) -> str | None:
    """Say why runs that agree as far as they go are still not equal."""
    for run in (one, other):
        if not run.complete:
            return f"No digest differs, but run {run.run} is {run.status} after step {run.last_step}: {run.error}."
    if one.last_step != other.last_step:
        return f"No digest differs, but one run ends at step {one.last_step} and the other at {other.last_step}."
    ranks = [[rank.rank for rank in run.ranks] for run in (one, other)]
    return None if ranks[0] == ranks[1] else f"One run has ranks {ranks[0]}, and the other {ranks[1]}."


def _compare_rank(expected: Trace, actual: Trace, rank: int) -> _RankComparison:
    result = _compare_steps(expected, actual, rank)
    is_same_end = expected.run.rank(rank).final_state == actual.run.rank(rank).final_state
    if is_same_end or (pair := final_pair(expected, actual, rank)) is None:
        return result
    result.lone_tensors = set(pair.expected["tensor"].to_pylist()) ^ set(pair.actual["tensor"].to_pylist())
    if pair.differs.any():
        result.first = result.first or final_difference(pair, expected, actual, rank)
        result.size = max(_norm_difference(pair, pair.labels("kind")) or 0, result.size or 0)
    return result


def _compare_steps(expected: Trace, actual: Trace, rank: int) -> _RankComparison:
    first_step, last_step = max(expected.run.first_step, actual.run.first_step), actual.run.last_step
    if expected.run.rank(rank).fingerprint == actual.run.rank(rank).fingerprint:
        return _RankComparison(compared_steps=last_step - first_step + 1)
    result = _RankComparison()
    stride = max(1, last_step // _SPREAD_STEPS_IN_FULL)
    for pair in step_pairs(expected, actual, rank):
        if pair.step >= first_step:
            result.compared_steps += 1
        result.lone_activations.update(pair.lone_activations)
        result.renamed = pair.renamed
        if pair.has_lone_evaluation:
            result.lone_evaluations.append(pair.step)
        if result.first is None:
            if pair.expected.equals(pair.actual) or not pair.differs.any():
                continue
            result.first = first_difference(pair, expected, actual, rank)
        kinds = pair.labels("kind")
        if pair.differs[(kinds == "input") | (pair.step < first_step)].any():
            result.inputs_equal = False
        loss_size, norm_size = _loss_difference(expected.run, actual.run, pair), _norm_difference(pair, kinds)
        size = max((each for each in (loss_size, norm_size) if each is not None), default=None)
        if size is not None:
            result.size = max(size, result.size or 0)
        is_early = pair.step - result.first.divergence.step < _SPREAD_STEPS_IN_FULL
        if is_early or pair.step % stride == 0 or pair.step == last_step:
            result.spread.append(Spread(pair.step, int(pair.differs.sum()), len(kinds), size, loss_size, norm_size))
    return result


def _loss_difference(expected: Run, actual: Run, pair: StepPair) -> float | None:
    left, right = _step_loss(expected, pair.step, pair.expected), _step_loss(actual, pair.step, pair.actual)
    return None if left is None or right is None else _largest_relative(np.array([left]), np.array([right]))


def _step_loss(run: Run, step: int, rows: pa.Table) -> float | None:
    loss = run.losses[step - run.first_step] if run.first_step <= step <= run.last_step else None
    if loss is None or run.context or not (run.settings or {}).get("script"):
        return loss
    # The first release kept the mean of a script's losses in a step, and not their sum.
    return loss * max(1, int(rows["kind"].to_pylist().count("loss")))


def _norm_difference(pair: StepPair, kinds: np.ndarray) -> float | None:
    if pair.actual["norm"].null_count == len(pair.actual):
        return None
    left, right, kept = pair.norms()
    # Each entry of an optimizer's state has a scale of its own. Beside the step counter, every moment is tiny.
    entries = [name.rpartition(".")[2] for name in pair.labels("tensor")]
    families = np.where(kinds == "optimizer", np.char.add("optimizer.", entries), kinds)
    of_families = (kept & (families == family) for family in set(families[kept]))
    return max((_largest_relative(left[rows], right[rows]) for rows in of_families), default=None)


def _largest_relative(expected: np.ndarray, actual: np.ndarray) -> float:
    finite = np.isfinite(expected)
    if (finite != np.isfinite(actual)).any():
        return math.inf
    expected, actual = expected[finite], actual[finite]
    floor = max(np.abs(expected).max(initial=0) * _NORM_FLOOR, np.finfo(np.float32).tiny)
    return float((np.abs(actual - expected) / np.maximum(np.abs(expected), floor)).max(initial=0))
