"""Lines up two traces by step, kind and name."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainprint.comparison.evaluations import without_lone_evaluations
from trainprint.comparison.renaming import Renaming
from trainprint.comparison.trace import Trace
from trainprint.core.plan import UNSEEN_ACTIVATION_NOTES
from trainprint.store.traces import TRACE_SCHEMA

_NO_ROWS = TRACE_SCHEMA.empty_table()
ABSENT = -1


@dataclass(frozen=True)
class StepPair:
    """One step of both traces. Row `left[i]` of `expected` goes with row `right[i]` of `actual`, in execution order."""

    step: int
    expected: pa.Table
    actual: pa.Table
    left: np.ndarray
    right: np.ndarray
    has_lone_evaluation: bool = False
    """An evaluation that only one run made was left out."""
    lone_activations: tuple[str, ...] = ()
    """Those that only one run recorded, and that were left out."""
    renamed: int = 0
    """How many weights of `expected` have been given the other run's names."""

    @cached_property
    def differs(self) -> np.ndarray:
        """Whether each pair differs. A row that one side lacks does."""
        both = (self.left != ABSENT) & (self.right != ABSENT)
        differs: np.ndarray = ~both
        if both.any():
            expected, actual = self.expected.take(self.left[both]), self.actual.take(self.right[both])
            unequal = pc.or_(*(pc.not_equal(expected[name], actual[name]) for name in ("digest", "dtype"))).to_numpy()
            if not expected["shape"].equals(actual["shape"]):
                shapes = zip(expected["shape"].to_pylist(), actual["shape"].to_pylist(), strict=True)
                unequal = unequal | np.array([left != right for left, right in shapes])
            differs[both] = unequal
        return differs

    def labels(self, column: str) -> np.ndarray:
        """Return the `kind` or `tensor` of each pair."""
        expected, actual = (np.array([*table[column].to_pylist(), ""]) for table in (self.expected, self.actual))
        return np.asarray(np.where(self.right != ABSENT, actual[self.right], expected[self.left]))

    def norms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each side's norm for each pair, and whether both sides kept one."""
        sides = [
            table["norm"].take(pa.array(rows, mask=rows == ABSENT))
            for table, rows in ((self.expected, self.left), (self.actual, self.right))
        ]
        return sides[0].to_numpy(), sides[1].to_numpy(), pc.and_(*map(pc.is_valid, sides)).to_numpy()

    def rows(self, position: int) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        expected, actual = (
            None if row == ABSENT else table.slice(row, 1).to_pylist()[0]
            for table, row in ((self.expected, self.left[position]), (self.actual, self.right[position]))
        )
        return expected, actual


def step_pairs(expected: Trace, actual: Trace, rank: int) -> Iterator[StepPair]:
    """Yield the steps that both runs reached. What only one of them was asked to record is left out."""
    one, other = expected.run, actual.run
    first, last = max(one.first_step, other.first_step) - 1, min(one.last_step, other.last_step)
    same_end = one.complete and other.complete and one.last_step == other.last_step and one.dry == other.dry
    # A step that was broken off is evidence as far as it got. What a shorter run did after its last step is not.
    has_partial_step = same_end or all(run.last_step > last or not run.complete for run in (one, other))
    end = last + 1 if has_partial_step else last
    common_kinds = pa.array(sorted(one.workload.kinds & other.workload.kinds), pa.string())
    renaming = _renaming(expected, actual, rank)
    is_compiled = not UNSEEN_ACTIVATION_NOTES.isdisjoint((*one.notes, *other.notes))
    for step, left, right in merge_steps(expected.steps(rank), actual.steps(rank)):
        if step > end:
            return
        if step < first:
            continue
        left = renaming.apply(left)
        if one.workload.kinds != other.workload.kinds:
            left, right = (table.filter(pc.is_in(table["kind"], common_kinds)) for table in (left, right))
        same_start = step == first and one.first_step == other.first_step
        whole = same_start or all(run.first_step <= step and step % run.workload.every == 0 for run in (one, other))
        row_count = len(left) + len(right)
        if one.workload.is_script and other.workload.is_script and len(left) != len(right) and first < step <= last:
            left, right = without_lone_evaluations(left, right)
        pair = _align(step, left, right, keep_unmatched=whole and (step < last or same_end))
        if one.is_users_code and other.is_users_code:
            pair = _without_lone_activations(pair, is_compiled=is_compiled)
        if len(pair.left):
            yield replace(pair, has_lone_evaluation=len(left) + len(right) < row_count, renamed=renaming.count)


def _renaming(expected: Trace, actual: Trace, rank: int) -> Renaming:
    """A built-in workload's names never change, so its traces are not read for this."""
    if not (expected.run.is_users_code or actual.run.is_users_code) or expected.run.first_step != actual.run.first_step:
        return Renaming(_NO_ROWS, _NO_ROWS)
    return Renaming(*(next(trace.steps(rank), (0, _NO_ROWS))[1] for trace in (expected, actual)))


def _without_lone_activations(pair: StepPair, *, is_compiled: bool) -> StepPair:
    """Leave out the activations that one run did not record, because it was compiled or calls a function for a module.

    Outside compiled code they may be the sign of another path, so they stay unless the gradients show that it is none.
    """
    is_lone = (pair.left == ABSENT) | (pair.right == ABSENT)
    if not is_lone.any():
        return pair
    kinds = pair.labels("kind")
    is_lone &= np.isin(kinds, ("activation", "input") if is_compiled else ("activation",))
    if not is_compiled and (pair.differs[~is_lone].any() or "gradient" not in kinds):
        return pair
    names = tuple(pair.labels("tensor")[is_lone].tolist())
    return replace(pair, left=pair.left[~is_lone], right=pair.right[~is_lone], lone_activations=names)


def final_pair(expected: Trace, actual: Trace, rank: int) -> StepPair | None:
    """Line up the models that both runs held as they ended, if both kept them and ended at the same step."""
    one, other = expected.run, actual.run
    # A run that was told to stop, as a replay is, never reached what a script does after its last step.
    is_same_end = one.last_step == other.last_step and one.workload.get("steps") == other.workload.get("steps")
    if not is_same_end or (left := expected.final_state(rank)) is None:
        return None
    if (right := actual.final_state(rank)) is None:
        return None
    return _align(other.last_step, _with_final_names(left, right), right, keep_unmatched=False)


def _with_final_names(left: pa.Table, right: pa.Table) -> pa.Table:
    """Two final states with the same shapes in the same order hold the same tensors, whatever they are called."""
    if set(left["tensor"].to_pylist()) == set(right["tensor"].to_pylist()) or not left["shape"].equals(right["shape"]):
        return left
    return left.set_column(left.schema.get_field_index("tensor"), left.schema.field("tensor"), right["tensor"])


def merge_steps(
    left: Iterator[tuple[int, pa.Table]], right: Iterator[tuple[int, pa.Table]]
) -> Iterator[tuple[int, pa.Table, pa.Table]]:
    """Yield each step that either side has, with an empty table for a side that lacks it."""
    heads = [next(left, None), next(right, None)]
    while any(heads):
        step = min(head[0] for head in heads if head)
        tables = [head[1] if head and head[0] == step else _NO_ROWS for head in heads]
        yield step, tables[0], tables[1]
        heads = [
            next(source, None) if head and head[0] == step else head
            for head, source in zip(heads, (left, right), strict=True)
        ]


def _align(step: int, expected: pa.Table, actual: pa.Table, *, keep_unmatched: bool) -> StepPair:
    if expected["tensor"].equals(actual["tensor"]) and expected["kind"].equals(actual["kind"]):
        rows = np.arange(len(actual))
        return StepPair(step, expected, actual, rows, rows)
    waiting = {key: row for row, key in enumerate(_keys(expected))}
    pairs = [(waiting.pop(key, ABSENT), row) for row, key in enumerate(_keys(actual))]
    for row in waiting.values():
        # Where the other run would have had it: after the row that precedes it there.
        place = next((index + 1 for index, pair in enumerate(pairs) if row and pair[0] == row - 1), 0)
        pairs.insert(place, (row, ABSENT))
    kept = np.array([pair for pair in pairs if keep_unmatched or ABSENT not in pair], np.int64).reshape(-1, 2)
    return StepPair(step, expected, actual, kept[:, 0], kept[:, 1])


def _keys(table: pa.Table) -> Iterator[tuple[str, str, int]]:
    """Number the rows of one name, so that the calls of a module that is called twice are matched in order."""
    seen: Counter[tuple[str, str]] = Counter()
    for key in zip(table["kind"].to_pylist(), table["tensor"].to_pylist(), strict=True):
        seen[key] += 1
        yield *key, seen[key]
