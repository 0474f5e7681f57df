"""The rules, on evidence that is made by hand."""

from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.core.guard_result import Coverage, GuardResult
from trainprint.core.places import Flip
from trainprint.core.verdict import worst
from trainprint.verdicts.rules import Circumstances, Decision, Evidence, Observed, Rule, decide, needs_rerun
from trainprint.verdicts.vote import Reference, Relation, Trust

EQUAL = Observed(equal=True)
SLOW = Observed(equal=True, slow=True)
OTHER = Observed()
WRONG = Observed(miscomputed=True)
CRASHED = Observed(finished=False)
NAN = Observed(finite=False)
SAME = Reference(Relation.SAME_PLATFORM, Trust.CONFIRMED)
NEW = Reference(Relation.OTHER_PLATFORM, Trust.OWN)
NONE = Reference(Relation.MISSING, Trust.OWN)
UNCONFIRMED = replace(SAME, trust=Trust.UNCONFIRMED)

TABLE = [
    (Evidence(replace(SAME, relation=Relation.DAMAGED), [EQUAL]), "inconclusive", None),
    (Evidence(NONE, [OTHER], may_create_baseline=False), "inconclusive", None),
    (Evidence(SAME, [EQUAL]), "match", None),
    (Evidence(NEW, [EQUAL]), "match", None),
    (Evidence(NEW, [EQUAL], needs_second_node=True), "inconclusive", None),
    (Evidence(SAME, [SLOW, SLOW]), "slow", None),
    (Evidence(SAME, [SLOW, EQUAL]), "match", None),
    (Evidence(SAME, [SLOW, WRONG], False), "corrupt", "transient"),
    (Evidence(SAME, [SLOW, CRASHED], False), "inconclusive", None),
    (Evidence(SAME, [replace(EQUAL, meets_expectations=False)]), "unmet", None),
    (Evidence(SAME, [WRONG, EQUAL], False), "corrupt", "transient"),
    (Evidence(SAME, [WRONG, WRONG]), "corrupt", "persistent"),
    (Evidence(SAME, [WRONG, WRONG], False), "corrupt", "intermittent"),
    (Evidence(SAME, [WRONG, CRASHED], False), "corrupt", None),
    (Evidence(SAME, [WRONG]), "corrupt", None),
    (Evidence(SAME, [replace(WRONG, finished=False, finite=False), EQUAL], False), "corrupt", "transient"),
    (Evidence(UNCONFIRMED, [WRONG]), "inconclusive", None),
    (Evidence(UNCONFIRMED, [WRONG, WRONG]), "inconclusive", "persistent"),
    (Evidence(UNCONFIRMED, [WRONG, WRONG], False), "corrupt", "intermittent"),
    (Evidence(replace(SAME, trust=Trust.CONTESTED), [WRONG]), "inconclusive", None),
    (Evidence(replace(SAME, trust=Trust.SUPERSEDED), [WRONG]), "inconclusive", None),
    (Evidence(SAME, [CRASHED]), "inconclusive", None),
    (Evidence(NEW, [WRONG, CRASHED], False), "inconclusive", None),
    (Evidence(NONE, [OTHER, CRASHED], False), "inconclusive", None),
    (Evidence(SAME, [WRONG, EQUAL], False, strict=False), "nondeterministic", None),
    (Evidence(SAME, [OTHER, EQUAL], False), "nondeterministic", None),
    (Evidence(NEW, [WRONG, WRONG], False), "nondeterministic", None),
    (Evidence(NONE, [OTHER, OTHER], False), "nondeterministic", None),
    (Evidence(SAME, [OTHER]), "nondeterministic", None),
    (Evidence(NONE, [NAN, NAN]), "nonfinite", None),
    (Evidence(NEW, [NAN]), "nonfinite", None),
    (Evidence(NEW, [WRONG, WRONG]), "drift", None),
    (Evidence(SAME, [OTHER, OTHER]), "drift", None),
    (Evidence(NEW, [WRONG]), "drift", None),
    (Evidence(NONE, [OTHER, OTHER]), "baselined", None),
    (Evidence(NONE, [OTHER, OTHER], fit_as_baseline=False), "inconclusive", None),
    (Evidence(replace(NONE, relation=Relation.ITSELF), [EQUAL]), "baselined", None),
]


@pytest.mark.parametrize(("evidence", "verdict", "recurrence"), TABLE)
def test_the_table(evidence, verdict, recurrence):
    decision = decide(evidence)
    assert (decision.verdict, decision.recurrence) == (verdict, recurrence)
    assert decision.exit_code == {"match": 0, "baselined": 0, "inconclusive": 3}.get(verdict, 1)
    assert (decision.next_action(["a"]) == "drain") == (verdict in ("corrupt", "slow"))
    assert decision.next_action(["a", "b"]) != "drain"


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (Evidence(SAME, [WRONG]), True),
        (Evidence(SAME, [SLOW]), True),
        (Evidence(NONE, [OTHER]), True),
        (Evidence(NONE, [OTHER, OTHER], False, runs_compute_differently=True), True),
        (Evidence(NONE, [OTHER, OTHER], False), False),
        (Evidence(NONE, [OTHER] * 3, False, runs_compute_differently=True), False),
        (Evidence(NONE, [OTHER], peers_agree=True), False),
        (Evidence(SAME, [EQUAL]), False),
        (Evidence(SAME, [CRASHED]), False),
        (Evidence(SAME, [WRONG], can_rerun=False), False),
    ],
)
def test_a_run_is_repeated_only_where_that_tells_more(evidence, expected):
    assert needs_rerun(evidence, decide(evidence)) == expected


TWICE = {"runs_agree": False, "runs_compute_differently": True}
REPEATS = Circumstances(known_to_repeat=True)


@pytest.mark.parametrize(
    ("runs", "between", "known", "verdict"),
    [
        ([WRONG], {}, Circumstances(), "drift"),
        ([WRONG, WRONG], {}, REPEATS, "drift"),
        ([WRONG, WRONG], {}, Circumstances(Flip.WEAK), "drift"),
        ([WRONG, WRONG], {}, Circumstances(Flip.CLEAR, has_known_change=True, flags_held=False), "corrupt"),
        ([WRONG, WRONG], {}, Circumstances(Flip.LOWEST_BIT), "corrupt"),
        ([WRONG, WRONG], {}, Circumstances(Flip.LOWEST_BIT, has_known_change=True), "drift"),
        ([WRONG], {}, Circumstances(majority_gives_reference=True), "corrupt"),
        ([WRONG], {}, Circumstances(majority_gives_reference=True, has_known_change=True), "drift"),
        ([WRONG], {}, Circumstances(device_failed=True), "corrupt"),
        ([WRONG], {}, Circumstances(operator_miscomputes=True), "corrupt"),
        ([WRONG], {}, Circumstances(operator_miscomputes=True, flags_held=False), "drift"),
        ([WRONG, EQUAL], TWICE, REPEATS, "corrupt"),
        ([WRONG, WRONG], TWICE, REPEATS, "corrupt"),
        ([WRONG, WRONG], TWICE, replace(REPEATS, looks_like_a_race=True), "nondeterministic"),
        ([WRONG, EQUAL], TWICE, Circumstances(), "nondeterministic"),
        ([WRONG, EQUAL], TWICE, replace(REPEATS, flags_held=False), "nondeterministic"),
        ([WRONG, EQUAL], TWICE, replace(REPEATS, flags_held=None), "nondeterministic"),
        ([WRONG, EQUAL], TWICE, replace(REPEATS, has_known_change=True), "nondeterministic"),
        ([WRONG, EQUAL], TWICE, replace(REPEATS, carries_state=True), "nondeterministic"),
        ([replace(OTHER, replicas_agree=False)], {}, Circumstances(), "drift"),
        ([replace(OTHER, replicas_agree=False)], {}, Circumstances(Flip.CLEAR), "corrupt"),
    ],
)
def test_a_users_code_is_corrupt_only_on_evidence_against_the_hardware(runs, between, known, verdict):
    assert decide(Evidence(SAME, runs, circumstances=known, **between)).verdict == verdict


def test_allowed_drift_exits_0_and_clears_nothing_else():
    assert decide(Evidence(NEW, [WRONG, WRONG], drift_is_allowed=True)).exit_code == 0
    for evidence, verdict, _ in TABLE:
        if verdict != "drift":
            assert decide(replace(evidence, drift_is_allowed=True)) == decide(evidence)


def any_of(kind, **others):
    return st.builds(kind, **{item.name: ... for item in fields(kind)} | others)


OBSERVED = any_of(Observed, shows_device_fault=st.just(False)).filter(lambda run: not (run.equal and run.miscomputed))
EVIDENCE = any_of(Evidence, runs=st.lists(OBSERVED, min_size=1, max_size=3), guard=st.none())


@settings(max_examples=600)
@given(EVIDENCE)
def test_no_pass_without_evidence_and_no_drain_without_cause(evidence):
    decision, runs, reference = decide(evidence), evidence.runs, evidence.reference
    if decision.exit_code == 0:
        assert reference.relation is not Relation.DAMAGED and runs[0].finite and runs[0].meets_expectations
        assert all(run.finished and run.replicas_agree for run in runs)
    if decision.verdict == "match":
        assert all(run.equal for run in runs)
    if decision.rule is Rule.BASELINED:
        assert evidence.fit_as_baseline and evidence.may_create_baseline and evidence.runs_agree
    if decision.verdict == "corrupt":
        assert evidence.strict
    faulty = replace(evidence, runs=[*runs[:-1], replace(runs[-1], shows_device_fault=True)])
    assert decide(faulty).verdict == "corrupt" and not needs_rerun(faulty, decide(faulty))


@pytest.mark.parametrize(
    ("result", "meets_expectations", "verdict"),
    [
        (GuardResult(Coverage(replayed_operators=1)), True, "match"),
        (GuardResult(Coverage(replayed_operators=1)), False, "unmet"),
        (GuardResult(Coverage(replayed_operators=1), turned_off="an error"), True, "inconclusive"),
        (GuardResult(Coverage(steps=9, replayed_steps=1, operators=5)), True, "inconclusive"),
    ],
)
def test_a_guarded_job_passes_only_on_what_was_checked(result, meets_expectations, verdict):
    assert decide(Evidence(NEW, [Observed(meets_expectations=meets_expectations)], guard=result)).verdict == verdict


def test_every_rule_has_a_verdict_and_an_allowed_drift_hides_none():
    decisions = {rule: Decision(rule) for rule in Rule}
    assert worst(decisions.values()).verdict == "corrupt"
    assert worst(decisions[rule] for rule in (Rule.ALLOWED_DRIFT, Rule.UNFINISHED, Rule.MATCH)).rule is Rule.UNFINISHED
    assert worst(decisions[rule] for rule in (Rule.DRIFT, Rule.NONFINITE, Rule.SLOW)).rule is Rule.NONFINITE
