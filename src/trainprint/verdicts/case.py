"""Gathers the evidence on one run and its reruns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from trainprint.comparison.runs import Comparison
from trainprint.core.diff_result import Diff
from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.findings import Finding, not_ignored
from trainprint.core.gx import Outcome
from trainprint.core.places import Flip
from trainprint.core.platform import FieldKind, field_kind
from trainprint.store.records import Run
from trainprint.verdicts.blame import BlamedSplit, blame_split
from trainprint.verdicts.causes import Causes, likely_causes
from trainprint.verdicts.group import Attempt, Group
from trainprint.verdicts.policy import Policy
from trainprint.verdicts.replays import miscomputed_operator
from trainprint.verdicts.rules import Blame, Circumstances, Evidence, Observed
from trainprint.verdicts.suites import users_outcomes
from trainprint.verdicts.vote import Reference, Relation, Trust

# A sum that is taken in another order moves only this many of the lowest bits.
_BITS_OF_ROUNDING = 4


@dataclass(frozen=True)
class Examined:
    run: Run
    observed: Observed
    comparison: Comparison | None = None
    """The comparison with the reference, where there is one."""
    expectations: Sequence[Outcome] = ()
    """The outcomes of the user's own expectations."""


@dataclass(frozen=True)
class Case:
    group: Group
    attempt: Attempt
    reference: Reference
    examined: list[Examined]
    """The run, followed by its reruns."""
    disagreement: Comparison | None = None
    """The first comparison of the run with a rerun that is not equal."""
    damage: StoreError | None = None

    @property
    def reference_run(self) -> Run | None:
        return self.group.runs[self.reference.run] if self.reference.run else None

    @cached_property
    def subject(self) -> Examined:
        """The run that the verdict is about. That is a rerun if the rerun alone went wrong."""

        def urgency(each: Examined) -> tuple[bool, ...]:
            observed = each.observed
            # A planted fault must not hide a real one in the rerun.
            is_real = (observed.miscomputed or not observed.replicas_agree) and not each.run.faulted
            differences = (not observed.replicas_agree, observed.miscomputed, not observed.equal)
            has_real_fault = observed.shows_device_fault and not each.run.is_drill(None)
            return has_real_fault, observed.shows_device_fault, is_real, *differences

        return max(self.examined, key=urgency)

    @cached_property
    def split(self) -> BlamedSplit | None:
        has_healthy_run = any(each.observed.replicas_agree for each in self.examined)
        return blame_split(self.subject.run, self.disagreement if has_healthy_run else None)

    @cached_property
    def peers_agree(self) -> bool:
        return self.damage is None and self.group.vote.is_in_majority(self.group.ballots(self.attempt)[0])

    @property
    def is_shared_by_most_nodes(self) -> bool:
        return self.peers_agree or self.reference.trust is Trust.CONTESTED

    @property
    def candidate(self) -> Run:
        """The run that would become the baseline. All the nodes of a majority name the same one."""
        majority = self.group.vote.majority if self.peers_agree else None
        return self.group.runs[majority.run] if majority else self.attempt.run

    @cached_property
    def evidence(self) -> Evidence:
        run, policy = self.attempt.run, self.group.policy
        return Evidence(
            self.reference,
            [each.observed for each in self.examined],
            runs_agree=self.disagreement is None,
            runs_compute_differently=self.disagreement is not None and self.disagreement.origin == "computation",
            peers_agree=self.peers_agree,
            can_rerun=self.attempt.can_rerun and not run.dry,
            strict=run.workload.is_strict,
            may_create_baseline=policy.baseline.missing == "create",
            fit_as_baseline=self.candidate.unfit_as_baseline is None,
            needs_second_node=policy.needs_second_node,
            drift_is_allowed=policy.check.allow_drift and self.why_drift_is_refused() is None,
            replica_blame=self.split.blame if self.split else Blame.ONE_NODE,
            has_known_answers=run.workload.is_probe,
            guard=run.guard,
            fault_is_shared=bool((fault := self.subject.run.device_fault) and fault.is_shared),
            circumstances=self._circumstances() if run.is_users_code else None,
        )

    @cached_property
    def causes(self) -> Causes:
        run, baseline = self.subject.run, self.group.baseline
        known_data = baseline.platform.get("data") if baseline and baseline.run == self.reference.run else None
        data_is_known = known_data is not None and known_data == run.platform.get("data")
        return likely_causes(self.reference_run, run, data_is_known=data_is_known)

    @cached_property
    def diff(self) -> Diff | None:
        """What `diff` said of these bits. It is None unless they differ from a reference that is calibrated."""
        comparison, reference = self.examined[0].comparison, self.reference_run
        if comparison is None or comparison.equal or reference is None:
            return None
        return self.group.diff_of(reference, self.attempt.run)

    @cached_property
    def replayed_fault(self) -> str | None:
        """A sentence on the operator that a replay has shown to compute wrongly."""
        comparison, reference = self.subject.comparison, self.reference_run
        if not (comparison and comparison.divergence and reference) or comparison.changes:
            return None
        return miscomputed_operator(self.group.store, reference, self.subject.run, comparison.divergence)

    @property
    def findings(self) -> list[Finding]:
        return not_ignored(self.subject.run.findings, self.group.policy.check.ignore)

    @property
    def flip(self) -> Flip | None:
        comparison = self.subject.comparison
        if comparison and self.reference.relation is Relation.SAME_PLATFORM and comparison.divergence:
            return comparison.flip
        if self.split:
            return self.split.split.flip
        return comparison.flip if comparison else None

    def _circumstances(self) -> Circumstances:
        if all(each.observed.replicas_agree and not each.observed.miscomputed for each in self.examined):
            return Circumstances()
        group, runs = self.group, self.attempt.runs
        contexts = [run.context for run in runs if run.context]
        has_relaxed_flags = any(context.relaxed_flags for context in contexts)
        causes = [self.causes, *(likely_causes(runs[0], rerun) for rerun in runs[1:])]
        is_baseline = group.baseline is not None and self.reference.run == group.baseline.run
        is_same_platform = self.reference.relation is Relation.SAME_PLATFORM
        majority = group.vote.majority if group.vote.has_quorum and not self.peers_agree else None
        return Circumstances(
            flip=self.flip,
            has_known_change=any(each.has_known_change for each in causes),
            carries_state=any(each.rewritten_files for each in causes),
            looks_like_a_race=self._looks_like_a_race(),
            flags_held=not has_relaxed_flags if has_relaxed_flags or len(contexts) == len(runs) else None,
            known_to_repeat=is_same_platform and is_baseline and group.baseline_is_known_to_repeat,
            majority_gives_reference=is_same_platform and majority is not None,
            device_failed=group.built_in_fails_on(self.subject.run),
            operator_miscomputes=self.replayed_fault is not None,
        )

    def _looks_like_a_race(self) -> bool:
        places = [each.comparison.divergence if each.comparison else None for each in self.examined]
        if len({place and (place.step, place.kind, place.tensor) for place in places}) > 1:
            return False
        return not all(place and (place.bit or 0) >= _BITS_OF_ROUNDING for place in places)

    def why_drift_is_refused(self) -> str | None:
        """Say what keeps `check.allow_drift` from accepting this difference."""
        comparison, limit = self.examined[0].comparison, self.group.policy.check.drift_rtol
        if comparison is None or self.reference.relation is not Relation.OTHER_PLATFORM:
            return "no known change of software explains it"
        if self.attempt.run.faulted or comparison.flip in (Flip.CLEAR, Flip.LOWEST_BIT):
            return "a single flipped bit is not rounding"
        if self.diff:
            return None if self.diff.exit_code == 0 else f"it accepts rounding, and diff says '{self.diff.result}'"
        if changed := [name for name in self.group.changes if field_kind(name) is not FieldKind.SOFTWARE]:
            return f"it accepts changes of software only, and {changed[0]} changed"
        if not comparison.inputs_equal or "input" not in self.attempt.run.workload.kinds:
            return "the inputs and initial weights are not known to be equal"
        if comparison.size is None or comparison.origin != "computation":
            return "the size of the difference could not be measured"
        if comparison.size > limit:
            return f"its size, {comparison.size:.2g}, is over check.drift_rtol={limit:g}"
        return None


def examine(group: Group, attempt: Attempt) -> Case:
    """Compare a run and its reruns with their reference, and with each other."""
    if attempt.run.workload.needs_no_baseline or any(run.device_fault for run in attempt.runs):
        alone = [_examine_alone(group, attempt, run) for run in attempt.runs]
        return Case(group, attempt, Reference(Relation.MISSING, Trust.OWN), alone)
    damage = group.damage
    if damage is None:
        try:
            return _examine(group, attempt, group.reference_for(attempt))
        except DamagedFileError as error:
            damage = error
    reference = Reference(Relation.DAMAGED, Trust.OWN, group.baseline_run.run if group.baseline_run else None)
    return Case(group, attempt, reference, [Examined(attempt.run, Observed(finished=False))], damage=damage)


def _examine_alone(group: Group, attempt: Attempt, run: Run) -> Examined:
    """Examine a run that needs no reference, since its answers are known or its device has shown a fault."""
    is_tested = attempt.is_latest and run is attempt.run and run.complete and not run.device_fault
    outcomes = users_outcomes(run, None, group.policy.expectations) if is_tested else []
    observed = Observed(
        finished=run.complete and not run.dry,
        equal=run.probe is not None and run.probe.passes,
        meets_expectations=all(outcome.success for outcome in outcomes),
        shows_device_fault=run.device_fault is not None,
    )
    return Examined(run, observed, None, outcomes)


def _examine(group: Group, attempt: Attempt, reference: Reference) -> Case:
    reference_run = group.runs[reference.run] if reference.run else None
    if reference_run is None:
        # With nothing to compare, this still reads the traces, so that a damaged run never becomes a baseline.
        group.compare(group.runs[group.vote.majority.run] if group.vote.majority else attempt.run, attempt.run)
    examined = [_examine_run(group, attempt, run, reference_run) for run in attempt.runs]
    between = (group.compare(attempt.run, rerun) for rerun in attempt.reruns)
    return Case(group, attempt, reference, examined, next((each for each in between if not each.equal), None))


def _examine_run(group: Group, attempt: Attempt, run: Run, reference: Run | None) -> Examined:
    comparison = group.compare(reference, run) if reference else None
    is_tested = attempt.is_latest and run is attempt.run
    findings = not_ignored(run.findings, group.policy.check.ignore)
    outcomes = users_outcomes(run, reference, group.policy.expectations, findings) if is_tested else []
    fails_on_findings = is_tested and _fails_on_findings(run, findings, group.policy)
    has_changed = run is not attempt.run and bool(attempt.run.platform.changes_to(run.platform))
    observed = Observed(
        finished=run.complete and not run.dry and (reference is None or run.last_step >= reference.last_step),
        finite=not run.nonfinite,
        equal=comparison is not None and comparison.equal,
        miscomputed=comparison is not None and comparison.origin == "computation" and not has_changed,
        slow=group.pace is not None and group.pace.is_exceeded_by(run),
        meets_expectations=all(outcome.success for outcome in outcomes) and not fails_on_findings,
        replicas_agree=run.replica_split is None,
    )
    return Examined(run, observed, comparison, outcomes)


def _fails_on_findings(run: Run, findings: list[Finding], policy: Policy) -> bool:
    """A run that was never examined cannot show that it has none."""
    if run.findings is None:
        return policy.check.findings == "fail" or bool(policy.expectations.findings)
    return policy.check.findings == "fail" and bool(findings)
