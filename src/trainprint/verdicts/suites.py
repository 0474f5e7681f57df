"""The tables of a run that Great Expectations tests, and the expectations that every run has."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from trainprint.comparison.runs import Comparison
from trainprint.core import gx
from trainprint.core.findings import Finding
from trainprint.core.gx import Expectation, Outcome
from trainprint.core.settings import Expectations
from trainprint.store.records import Run

if TYPE_CHECKING:
    import pandas as pd


def get_ready(expectations: Expectations) -> None:
    """Call this before training, so that a mistake costs no training and loading the library slows no timed step."""
    gx.load()
    for expectation in (*expectations.data, *expectations.steps, *expectations.run, *expectations.findings):
        gx.build(expectation)


def users_outcomes(
    run: Run, reference: Run | None, expectations: Expectations, findings: Sequence[Finding] = ()
) -> list[Outcome]:
    outcomes = []
    if expectations.steps:
        outcomes += gx.validate("steps", _steps_table(run, reference), expectations.steps)
    if expectations.run:
        outcomes += gx.validate("run", _run_table(run), expectations.run)
    if expectations.findings:
        outcomes += gx.validate("findings", _findings_table(findings), expectations.findings, may_be_empty=True)
    return outcomes


def standard_outcomes(run: Run, reference: Run | None, comparison: Comparison | None) -> list[Outcome]:
    """Test what the comparison found, and that the run is finite. Digests are never compared a second time here."""
    outcomes, steps = [], _steps_table(run, reference)
    if reference and comparison:
        outcomes += _digest_outcomes(run, reference, comparison)
        outcomes += gx.validate("steps", steps, [_row_count(len(reference.losses))])
    outcomes += gx.validate("run", _run_table(run), gx.within("nonfinite", 0, 0))
    if any(has_loss := [loss is not None for loss in run.losses]):
        outcomes += gx.validate("steps", steps[has_loss], gx.within("loss", -sys.float_info.max, sys.float_info.max))
    return outcomes


def _digest_outcomes(run: Run, reference: Run, comparison: Comparison) -> list[Outcome]:
    import pandas as pd

    own, baselines = (
        pd.DataFrame(map(asdict, each.ranks), columns=["rank", "fingerprint", "tensors"]) for each in (run, reference)
    )
    # An outer join makes a rank that one side lacks a null, and not a row less.
    ranks = own.merge(baselines, on="rank", how="outer", suffixes=("", "_of_baseline")).assign(equal=comparison.equal)
    all_equal = {"type": "expect_column_values_to_be_in_set", "column": "equal", "value_set": [True]}
    suite = [_row_count(len(reference.ranks)), all_equal]
    # Equal trainings have other fingerprints if, say, one of them evaluates at another step.
    if not comparison.equal or run.fingerprint == reference.fingerprint:
        suite += [_same_as_baseline(column) for column in ("tensors", "fingerprint")]
    return gx.validate("digests", ranks, suite)


def _same_as_baseline(column: str) -> Expectation:
    return {"type": "expect_column_pair_values_to_be_equal", "column_A": column, "column_B": f"{column}_of_baseline"}


def _steps_table(run: Run, reference: Run | None) -> "pd.DataFrame":
    import pandas as pd

    steps = pd.DataFrame({"loss": pd.Series(run.losses, dtype="float64"), "step_time_ms": run.step_times_ms})
    steps.insert(0, "step", steps.index + run.first_step)
    if reference:
        steps["baseline_loss"] = pd.Series(reference.losses, dtype="float64")
    return steps


def _run_table(run: Run) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame([run.metrics | {"node": run.node, "nonfinite": int(run.nonfinite)}])


def _findings_table(findings: Sequence[Finding]) -> "pd.DataFrame":
    import pandas as pd

    rows = [finding.to_json() | {"tensors": " ".join(finding.tensors)} for finding in findings]
    return pd.DataFrame(rows, columns=list(Finding.__dataclass_fields__)).astype({"step": "int64"})


def _row_count(count: int) -> Expectation:
    return {"type": "expect_table_row_count_to_equal", "value": count}
