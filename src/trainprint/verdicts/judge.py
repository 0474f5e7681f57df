"""Gives each run of a group its verdict, and moves the baseline where the verdicts call for it."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

from trainprint.core.errors import StoreError
from trainprint.core.places import Divergence
from trainprint.core.verdict import Verdict
from trainprint.store.baselines import Baselines
from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.verdicts.blame import nodes_of_ranks
from trainprint.verdicts.case import Case, examine
from trainprint.verdicts.group import Attempt, Group, read_group
from trainprint.verdicts.notes import notes_for_one_run, notes_on
from trainprint.verdicts.policy import Policy
from trainprint.verdicts.reasons import reason
from trainprint.verdicts.rules import Decision, Rule, decide, needs_rerun
from trainprint.verdicts.state import FaultsOf, open_faults_of
from trainprint.verdicts.suites import standard_outcomes

_DRILL = "This is a drill: the fault was planted."
_REPLICA_RULES = (Rule.CORRUPT_REPLICA, Rule.REPLICAS_DRIFT, Rule.REPLICAS_DIFFER, Rule.EITHER_REPLICA)


@dataclass(frozen=True)
class JudgedCase:
    case: Case
    decision: Decision

    @property
    def needs_rerun(self) -> bool:
        return needs_rerun(self.case.evidence, self.decision)

    @property
    def divergence(self) -> Divergence | None:
        case, rule = self.case, self.decision.rule
        if fault := case.subject.run.device_fault:
            return fault.place
        if (guard := case.subject.run.guard) and guard.alarm:
            return guard.alarm.place
        if case.split and rule in _REPLICA_RULES:
            return case.split.split.divergence
        comparison = case.disagreement if rule is Rule.RUNS_DISAGREE else case.subject.comparison
        return comparison.divergence if comparison else None

    @cached_property
    def suspects(self) -> list[str]:
        """The nodes that the evidence points to."""
        subject, split, rule = self.case.subject, self.case.split, self.decision.rule
        if fault := subject.run.device_fault:
            return fault.nodes or [subject.run.lead_node]
        if rule is Rule.CORRUPT and subject.comparison and subject.comparison.first_ranks:
            return nodes_of_ranks(subject.run, subject.comparison.first_ranks)
        if split and rule in (Rule.CORRUPT_REPLICA, Rule.EITHER_REPLICA):
            return nodes_of_ranks(subject.run, split.split.suspects)
        if rule is Rule.EITHER_NODE and self.case.reference_run:
            return [*subject.run.nodes, *self.case.reference_run.nodes]
        if self.decision.verdict is Verdict.INCONCLUSIVE and len(subject.run.nodes) > 1:
            return subject.run.failed_nodes
        return subject.run.nodes if self.decision.verdict in (Verdict.CORRUPT, Verdict.SLOW) else []

    @property
    def is_drill(self) -> bool:
        run = self.case.subject.run
        # The probe knows which of its errors was planted.
        return run.is_drill(self.divergence) and (run.device_fault is not None or not run.workload.is_probe)

    def to_check(self, check_id: str, checked: datetime) -> Check:
        case, decision, run = self.case, self.decision, self.case.subject.run
        node, device = run.lead_node, run.device
        if fault := run.device_fault:
            node, device = self.suspects[0], fault.device or device
        elif decision.verdict is Verdict.CORRUPT and self.divergence:
            node, device = self.suspects[0], run.rank(self.divergence.rank).device or device
        drill = self.is_drill
        other = next((each for each in case.attempt.runs if each is not run), None)
        return Check(
            check=check_id,
            checked=checked,
            verdict=decision.verdict,
            recurrence=decision.recurrence,
            next=decision.next_action(self.suspects),
            exit_code=decision.exit_code,
            reason=f"{reason(decision, case).removesuffix('.')}. {_DRILL}" if drill else reason(decision, case),
            name=run.name,
            workload_key=run.workload.job_key,
            node=node,
            run=run.run,
            rerun=other.run if other else None,
            baseline=case.candidate.run if decision.rule is Rule.BASELINED else case.reference.run,
            # A majority with the same bits lifts a fault, but must not lift one that the device itself showed.
            fingerprint=None if fault else run.fingerprint,
            device=device,
            changes={} if fault else case.group.changes,
            metrics=run.metrics,
            divergence=self.divergence,
            notes=notes_on(decision, case, is_drill=drill),
            suspects=self.suspects,
            hosts=run.nodes if len(run.nodes) > 1 else [],
            drill=drill,
            diff=case.diff if decision.rule in (Rule.DRIFT, Rule.ALLOWED_DRIFT) else None,
            findings=case.findings,
        )


def judge_group(store: Store, attempts: Sequence[Attempt], policy: Policy, faults_of: FaultsOf) -> list[JudgedCase]:
    """Judge runs of one workload on one platform. The baseline stays as it is while any of them needs a rerun."""
    while True:
        group = read_group(store, attempts, policy, faults_of)
        cases = [examine(group, attempt) for attempt in attempts]
        judged = [JudgedCase(case, decide(case.evidence)) for case in cases]
        # If another node has moved the baseline meanwhile, the runs must be compared with the new one.
        try:
            if any(each.needs_rerun for each in judged) or _move_baseline(group, judged):
                return judged
        except StoreError as error:
            return [_without_move(each, error) for each in judged]


def judge(store: Store, attempt: Attempt, policy: Policy) -> Check | None:
    """Judge one run, or return None if it must be run again first. The caller stores the check."""
    problems: list[StoreError] = []
    faults_of = functools.cache(lambda node: open_faults_of(store, node, problems))
    (judged,) = judge_group(store, [attempt], policy, faults_of)
    if judged.needs_rerun:
        return None
    case, subject = judged.case, judged.case.subject
    is_compared = not (case.damage or subject.run.device_fault or subject.run.workload.needs_no_baseline)
    outcomes = standard_outcomes(subject.run, case.reference_run, subject.comparison) if is_compared else []
    expectations = [asdict(outcome) for outcome in (*outcomes, *case.examined[0].expectations)]
    check = judged.to_check(new_id(), datetime.now(UTC))
    notes = [*check.notes, *notes_for_one_run(check, case, faults_of(check.node))]
    notes += [f"An earlier fault of the node may be hidden: {problem}." for problem in problems[:1]]
    return replace(check, expectations=expectations, notes=notes)


def _move_baseline(group: Group, judged: Sequence[JudgedCase]) -> bool:
    """Create, confirm or inherit the baseline. Return False if another writer moved it first."""
    latest = [each for each in judged if each.case.attempt.is_latest]
    if group.baselines is None:
        return True
    if first := next((each.case for each in latest if each.decision.rule is Rule.BASELINED), None):
        return _create_baseline(group.baselines, first)

    baseline, majority = group.baseline, group.vote.majority
    matched = [each.case for each in latest if each.decision.rule is Rule.MATCH and not each.case.attempt.run.faulted]
    if not (baseline and group.baseline_run and matched) or (
        majority and not any(each.peers_agree for each in matched)
    ):
        return True
    runs: list[Run] = [each.attempt.run for each in matched]
    provisional = baseline.provisional and all(run.lead_node == group.baseline_run.lead_node for run in runs)
    if not group.changes and provisional == baseline.provisional:
        return True
    action, platform = ("inherit", runs[0].platform) if group.changes else ("confirm", baseline.platform)
    why = _why(group) if majority else f"run {runs[0].run} on {runs[0].lead_node} matched"
    return bool(group.baselines.move(group.baseline_run, platform, action=action, provisional=provisional, reason=why))


def _without_move(judged: JudgedCase, error: StoreError) -> JudgedCase:
    """A baseline that could not be stored changes no other verdict than the one that would announce it."""
    if judged.decision.rule is not Rule.BASELINED:
        return judged
    return JudgedCase(replace(judged.case, damage=error), Decision(Rule.DAMAGED))


def _create_baseline(baselines: Baselines, case: Case) -> bool:
    run, provisional = case.candidate, not case.peers_agree
    why = "the first run" if provisional else _why(case.group)
    if not baselines.move(run, run.platform, action="create", provisional=provisional, reason=why):
        return False
    # A script that fills a cache of its own reads other files from its second run on. That platform is the usual one.
    if rerun := next((each for each in case.attempt.reruns if run.platform.changes_to(each.platform)), None):
        state = Baselines.of(baselines.store, run.workload)
        state.move(run, rerun.platform, action="inherit", provisional=provisional, reason=f"rerun {rerun.run} matched")
    return True


def _why(group: Group) -> str:
    vote = group.vote
    assert vote.majority is not None
    return f"{len(vote.votes[vote.majority.bits])} of {vote.voter_count} nodes agree"
