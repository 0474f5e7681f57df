"""The Great Expectations suites: one for the prepared data, and those that pass or fail a run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainprint.core import gx
from trainprint.core.gx import Expectation, Outcome
from trainprint.core.settings import Expectations
from trainprint.store.records import Run


@dataclass(frozen=True)
class RunOutcomes:
    equality: list[Outcome]
    """Empty where there is no baseline."""
    finiteness: list[Outcome]
    users: list[Outcome]

    @property
    def equal(self) -> bool:
        return bool(self.equality) and passed(self.equality)


def passed(outcomes: Sequence[Outcome]) -> bool:
    return all(outcome.success for outcome in outcomes)


def get_ready(expectations: Expectations) -> None:
    """Before training: a mistake in them then costs none, and loading the library disturbs no timed step."""
    gx.load()
    for expectation in (*expectations.data, *expectations.steps, *expectations.run):
        gx.build(expectation)


def validate_run(run: Run, baseline: Run | None, users: Expectations) -> RunOutcomes:
    import pandas as pd

    equality = []
    if baseline is not None:
        # Outer, so that a rank that one side lacks is a null and not a row less. Hex, as floats would round.
        ranks = pd.merge(
            *(pd.DataFrame(each.ranks, columns=["rank", "fingerprint", "tensors"]) for each in (run, baseline)),
            on="rank",
            how="outer",
            suffixes=("", "_of_baseline"),
        )
        suite: list[Expectation] = [_row_count(len(baseline.ranks))]
        suite += [_not_null(column) for column in ("fingerprint", "fingerprint_of_baseline")]
        suite += [_equal(column, f"{column}_of_baseline") for column in ("tensors", "fingerprint")]
        equality = gx.validate("digests", ranks, suite)

    steps = pd.DataFrame({"loss": pd.Series(run.losses, dtype="float64"), "step_time_ms": run.step_times_ms})
    steps.insert(0, "step", steps.index + run.first_step)
    if baseline is not None:
        steps["baseline_loss"] = pd.Series(baseline.losses, dtype="float64")
        equality += gx.validate("steps", steps, [_row_count(len(baseline.losses))])
    summary = pd.DataFrame([run.metrics | {"node": run.node, "nonfinite": int(run.nonfinite)}])
    finiteness = gx.validate("run", summary, [{"type": "expect_column_max_to_be_between", **_range("nonfinite", 0, 0)}])
    if any(has_loss := [loss is not None for loss in run.losses]):
        finiteness += gx.validate("steps", steps[has_loss], gx.within("loss", -sys.float_info.max, sys.float_info.max))
    tables = (("steps", steps, users.steps), ("run", summary, users.run))
    own = [outcome for name, frame, suite in tables if suite for outcome in gx.validate(name, frame, suite)]
    return RunOutcomes(equality, finiteness, own)


def _range(column: str, low: float, high: float) -> dict[str, Any]:
    return {"column": column, "min_value": low, "max_value": high}


def _not_null(column: str) -> Expectation:
    return {"type": "expect_column_values_to_not_be_null", "column": column}


def _row_count(count: int) -> Expectation:
    return {"type": "expect_table_row_count_to_equal", "value": count}


def _equal(one: str, other: str) -> Expectation:
    return {"type": "expect_column_pair_values_to_be_equal", "column_A": one, "column_B": other}
