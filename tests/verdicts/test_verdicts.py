from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.verdicts.rules import VERDICTS, Evidence, Observed, decide, worst

EQUAL = Observed(equal=True)
SLOW = Observed(equal=True, slow=True)
OTHER = Observed()
WRONG = Observed(miscomputed=True)
CRASHED = Observed(complete=False)
NAN = Observed(finite=False)
SAME, NEW = "same_platform", "other_platform"

TABLE = [
    (Evidence("damaged", EQUAL), "inconclusive", None),
    (Evidence("missing", OTHER, may_create_baseline=False), "inconclusive", None),
    (Evidence(SAME, EQUAL), "match", None),
    (Evidence(NEW, EQUAL), "match", None),
    (Evidence(SAME, SLOW, SLOW, True), "slow", None),
    (Evidence(SAME, SLOW, EQUAL, True), "match", None),
    (Evidence(SAME, SLOW, WRONG), "corrupt", "transient"),
    (Evidence(SAME, SLOW, CRASHED), "inconclusive", None),
    (Evidence(SAME, replace(EQUAL, meets_expectations=False)), "unmet", None),
    (Evidence(SAME, WRONG, EQUAL), "corrupt", "transient"),
    (Evidence(SAME, WRONG, WRONG, True), "corrupt", "persistent"),
    (Evidence(SAME, WRONG, WRONG), "corrupt", "intermittent"),
    (Evidence(SAME, WRONG, CRASHED), "corrupt", None),
    (Evidence(SAME, WRONG, can_rerun=False), "corrupt", None),
    (Evidence(SAME, replace(WRONG, complete=False, finite=False), EQUAL), "corrupt", "transient"),
    (Evidence(SAME, WRONG, WRONG, True, baseline_is_unconfirmed=True), "inconclusive", "persistent"),
    (Evidence(SAME, WRONG, EQUAL, baseline_is_unconfirmed=True), "corrupt", "transient"),
    (Evidence(SAME, CRASHED), "inconclusive", None),
    (Evidence(SAME, Observed(stopped_short=True)), "inconclusive", None),
    (Evidence(NEW, WRONG, CRASHED), "inconclusive", None),
    (Evidence("missing", OTHER, CRASHED), "inconclusive", None),
    (Evidence(NEW, WRONG, EQUAL), "corrupt", "transient"),
    (Evidence(NEW, WRONG, EQUAL, strict=False), "nondeterministic", None),
    (Evidence(SAME, OTHER, EQUAL), "nondeterministic", None),
    (Evidence(NEW, WRONG, WRONG), "nondeterministic", None),
    (Evidence("missing", OTHER, OTHER), "nondeterministic", None),
    (Evidence(SAME, OTHER, can_rerun=False), "nondeterministic", None),
    (Evidence("missing", NAN, NAN, True), "nonfinite", None),
    (Evidence(NEW, NAN, NAN, True), "nonfinite", None),
    (Evidence(NEW, WRONG, WRONG, True), "drift", None),
    (Evidence(SAME, OTHER, OTHER, True), "drift", None),
    (Evidence(NEW, WRONG, can_rerun=False), "drift", None),
    (Evidence("missing", OTHER, OTHER, True), "baselined", None),
    (Evidence("missing", OTHER, OTHER, True, fit_as_baseline=False), "inconclusive", None),
    (Evidence("itself", EQUAL, can_rerun=False), "baselined", None),
]


@pytest.mark.parametrize(("evidence", "verdict", "recurrence"), TABLE)
def test_the_table(evidence, verdict, recurrence):
    decision = decide(evidence)
    assert (decision.verdict, decision.recurrence) == (verdict, recurrence)
    assert decision.exit_code == {"match": 0, "baselined": 0, "inconclusive": 3}.get(verdict, 1)
    assert (decision.next == "drain") == (verdict in ("corrupt", "slow"))


@pytest.mark.parametrize("evidence", [Evidence(SAME, WRONG), Evidence(SAME, SLOW), Evidence("missing", OTHER)])
def test_a_run_that_does_not_match_is_run_again(evidence):
    assert decide(evidence) is None


def test_allowed_drift_exits_0_and_clears_nothing_else():
    assert decide(Evidence(NEW, WRONG, WRONG, True, drift_is_allowed=True)).exit_code == 0
    for evidence, verdict, _ in TABLE:
        if verdict != "drift":
            assert decide(replace(evidence, drift_is_allowed=True)) == decide(evidence)


def any_of(kind, **others):
    return st.builds(
        kind, **{name: st.booleans() for name, field in kind.__annotations__.items() if field is bool} | others
    )


OBSERVED = any_of(Observed).filter(lambda run: not (run.equal and run.miscomputed))
STANDINGS = st.sampled_from(["damaged", "missing", SAME, NEW])


@settings(max_examples=600)
@given(any_of(Evidence, baseline=STANDINGS, run=OBSERVED, rerun=st.none() | OBSERVED))
def test_no_pass_without_evidence_and_no_drain_without_cause(evidence):
    decision = decide(evidence)
    if decision is None:
        assert evidence.can_rerun and evidence.rerun is None
        return
    runs = [run for run in (evidence.run, evidence.rerun) if run]
    if decision.exit_code == 0:
        assert evidence.baseline != "damaged" and evidence.run.finite and evidence.run.meets_expectations
        assert all(run.finished for run in runs)
    if decision.verdict == "match":
        assert all(run.equal for run in runs)
    if decision.verdict == "baselined":
        assert evidence.fit_as_baseline and evidence.may_create_baseline
        assert evidence.runs_agree or not evidence.can_rerun
    if decision.verdict == "corrupt":
        assert evidence.strict


def test_verdicts_sum_up_to_the_worst():
    assert worst(["match", "inconclusive", "baselined"]) == "inconclusive"
    assert worst(["drift", "nonfinite", "slow"]) == "nonfinite"
    assert worst(reversed(VERDICTS)) == "corrupt"
    assert worst([]) == "inconclusive"
