"""The Great Expectations suites: one for the prepared data, and those that pass or fail a run."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from trainprint.checks import gx
from trainprint.checks.gx import Expectation, Outcome
from trainprint.datasets.cache import PreparedData, prepared_data
from trainprint.datasets.prepared import column_values, describe
from trainprint.errors import UsageError
from trainprint.settings import Expectations, Settings
from trainprint.store.records import Run
from trainprint.store.store import Store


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


def checked_data(settings: Settings, store: Store) -> PreparedData | None:
    return prepared_data(settings, store, lambda table: require_good_data(table, settings.expectations.data))


def require_good_data(table: pa.Table, users: Sequence[Expectation]) -> None:
    import pandas as pd

    description = describe(table)
    frame = pd.DataFrame({name: table[name].to_numpy() for name in ("split", "label")})
    suite: list[Expectation] = [
        {"type": "expect_table_row_count_to_be_between", "min_value": 2},
        {"type": "expect_column_distinct_values_to_contain_set", "column": "split", "value_set": ["train"]},
        {"type": "expect_column_unique_value_count_to_be_between", "column": "label", "min_value": 2},
        *_within("label", 0, len(description.labels) - 1),
    ]
    if description.vocabulary_size is not None:
        tokens = column_values(table, "tokens")
        frame["length"], frame["largest_token"] = table["length"].to_numpy(), tokens.max(axis=1)
        suite += [*_within("length", 1, tokens.shape[1]), *_within("largest_token", 1, description.vocabulary_size - 1)]
    if "dense" in table.column_names:
        frame["largest_dense"] = abs(column_values(table, "dense")).max(axis=1).astype("float64")
        suite += _within("largest_dense", 0, sys.float_info.max)
    if failed := [outcome for outcome in gx.validate("data", frame, [*suite, *users]) if not outcome.success]:
        raise UsageError(f"the data set '{description.name}' fails {failed[0]}")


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
        finiteness += gx.validate("steps", steps[has_loss], _within("loss", -sys.float_info.max, sys.float_info.max))
    tables = (("steps", steps, users.steps), ("run", summary, users.run))
    own = [outcome for name, frame, suite in tables if suite for outcome in gx.validate(name, frame, suite)]
    return RunOutcomes(equality, finiteness, own)


def _within(column: str, low: float, high: float) -> list[Expectation]:
    """With the test for nulls, without which NaN is within any range."""
    return [_not_null(column), {"type": "expect_column_values_to_be_between", **_range(column, low, high)}]


def _range(column: str, low: float, high: float) -> dict[str, Any]:
    return {"column": column, "min_value": low, "max_value": high}


def _not_null(column: str) -> Expectation:
    return {"type": "expect_column_values_to_not_be_null", "column": column}


def _row_count(count: int) -> Expectation:
    return {"type": "expect_table_row_count_to_equal", "value": count}


def _equal(one: str, other: str) -> Expectation:
    return {"type": "expect_column_pair_values_to_be_equal", "column_A": one, "column_B": other}
