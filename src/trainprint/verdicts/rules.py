"""The rules that turn evidence into a verdict, for a run on its own and for each run of a fleet."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from trainprint.core.guard_result import GuardResult
from trainprint.core.node_names import is_node_name
from trainprint.core.places import Flip
from trainprint.core.verdict import Next, Recurrence, Verdict
from trainprint.verdicts.vote import QUORUM, Reference, Relation, Trust


class Rule(Enum):
    """Why a verdict was given. Each rule has its own wording in reasons.py."""

    MATCH = auto()
    BASELINED = auto()
    IS_BASELINE = auto()
    CORRUPT = auto()
    CORRUPT_REPLICA = auto()
    DEVICE_FAULT = auto()
    SHARED_FAULT = auto()
    RIGHT_ANSWERS = auto()
    UNEXPLAINED_ANSWER = auto()
    GUARD_FINDS_NOTHING = auto()
    GUARD_FINDS_NONFINITE = auto()
    GUARD_FINDS_NO_CAUSE = auto()
    GUARD_CHECKED_NOTHING = auto()
    SLOW = auto()
    UNMET = auto()
    NONFINITE = auto()
    DRIFT = auto()
    ALLOWED_DRIFT = auto()
    REPLICAS_DRIFT = auto()
    RUNS_DISAGREE = auto()
    NODES_DISAGREE = auto()
    DIFFERS = auto()
    REPLICAS_DIFFER = auto()
    DAMAGED = auto()
    UNFINISHED = auto()
    SUPERSEDED = auto()
    NO_BASELINE = auto()
    UNFIT_AS_BASELINE = auto()
    NO_SECOND_NODE = auto()
    EITHER_NODE = auto()
    EITHER_REPLICA = auto()
    BASELINE_CONTESTED = auto()
    TIE = auto()


_RULES_BY_OUTCOME = {
    (Verdict.MATCH, Next.NONE): [Rule.MATCH, Rule.RIGHT_ANSWERS, Rule.GUARD_FINDS_NOTHING],
    (Verdict.BASELINED, Next.NONE): [Rule.BASELINED, Rule.IS_BASELINE],
    (Verdict.CORRUPT, Next.DRAIN): [Rule.CORRUPT, Rule.CORRUPT_REPLICA, Rule.DEVICE_FAULT, Rule.SHARED_FAULT],
    (Verdict.SLOW, Next.DRAIN): [Rule.SLOW],
    (Verdict.UNMET, Next.REVIEW): [Rule.UNMET],
    (Verdict.NONFINITE, Next.REVIEW): [Rule.NONFINITE, Rule.GUARD_FINDS_NONFINITE],
    (Verdict.DRIFT, Next.REVIEW): [Rule.DRIFT, Rule.REPLICAS_DRIFT],
    (Verdict.DRIFT, Next.NONE): [Rule.ALLOWED_DRIFT],
    (Verdict.NONDETERMINISTIC, Next.REVIEW): [
        Rule.RUNS_DISAGREE,
        Rule.NODES_DISAGREE,
        Rule.DIFFERS,
        Rule.REPLICAS_DIFFER,
        Rule.GUARD_FINDS_NO_CAUSE,
    ],
    (Verdict.INCONCLUSIVE, Next.RETRY): [Rule.UNFINISHED, Rule.SUPERSEDED, Rule.GUARD_CHECKED_NOTHING],
    (Verdict.INCONCLUSIVE, Next.REVIEW): [
        *(Rule.DAMAGED, Rule.NO_BASELINE, Rule.UNFIT_AS_BASELINE, Rule.NO_SECOND_NODE),
        *(Rule.EITHER_NODE, Rule.EITHER_REPLICA, Rule.BASELINE_CONTESTED, Rule.TIE, Rule.UNEXPLAINED_ANSWER),
    ],
}
_OUTCOMES = {rule: outcome for outcome, rules in _RULES_BY_OUTCOME.items() for rule in rules}


class Blame(Enum):
    """What a disagreement between replicas points to."""

    ONE_NODE = auto()
    SEVERAL_NODES = auto()
    PLATFORM = auto()


@dataclass(frozen=True)
class Observed:
    """How one run compares with the reference."""

    finished: bool = True
    """It ended in order, and got as far as the reference did."""
    finite: bool = True
    equal: bool = False
    miscomputed: bool = False
    """A digest differs, although all inputs up to that point were equal."""
    slow: bool = False
    meets_expectations: bool = True
    replicas_agree: bool = True
    shows_device_fault: bool = False
    """The run shows by itself that its device is faulty, so it is compared with nothing."""


@dataclass(frozen=True)
class Circumstances:
    """What a difference in a user's own code needs before the hardware is blamed. A setting can come from anywhere."""

    flip: Flip | None = None
    """It is set where the first difference is a single bit."""
    has_known_change: bool = False
    """A file or a variable that the code reads has changed."""
    carries_state: bool = False
    """The code reads a file and then changes it, so a run and its rerun may not have had the same settings."""
    looks_like_a_race: bool = False
    """Every run leaves the reference at the same tensor, each in its own way. An unseen setting can cause that."""
    flags_held: bool | None = True
    """torch's deterministic flags held during the steps. It is None where the run did not check."""
    known_to_repeat: bool = False
    """At least two runs have given the reference's bits."""
    majority_gives_reference: bool = False
    """So did a majority of three or more like nodes."""
    device_failed: bool = False
    """A built-in workload has an open fault on the same device."""
    operator_miscomputes: bool = False
    """In a replay, an operator that is given the same as on the good side has another output."""


@dataclass(frozen=True)
class Evidence:
    reference: Reference
    runs: Sequence[Observed]
    """The run, followed by its reruns."""
    runs_agree: bool = True
    runs_compute_differently: bool = False
    """The run and a rerun differ from each other on equal inputs."""
    peers_agree: bool = False
    """A majority of the nodes gives the run's bits."""
    can_rerun: bool = True
    strict: bool = True
    may_create_baseline: bool = True
    fit_as_baseline: bool = True
    needs_second_node: bool = False
    drift_is_allowed: bool = False
    replica_blame: Blame = Blame.ONE_NODE
    has_known_answers: bool = False
    """The runs are the probe's. One is `equal` if it gave the right answers."""
    guard: GuardResult | None = None
    fault_is_shared: bool = False
    """The fault that a run shows lies between its ranks, as in a link."""
    circumstances: Circumstances | None = None
    """It is None for a built-in workload, whose inputs are all known."""

    @property
    def is_split(self) -> bool:
        return not all(run.replicas_agree for run in self.runs)

    @property
    def recurrence(self) -> Recurrence | None:
        if not any(rerun.finished for rerun in self.runs[1:]):
            return None
        if any(run.equal for run in self.runs):
            return Recurrence.TRANSIENT
        return Recurrence.PERSISTENT if self.runs_agree else Recurrence.INTERMITTENT


@dataclass(frozen=True)
class Decision:
    rule: Rule
    recurrence: Recurrence | None = None

    @property
    def verdict(self) -> Verdict:
        return _OUTCOMES[self.rule][0]

    @property
    def exit_code(self) -> int:
        if self.verdict is Verdict.INCONCLUSIVE:
            return 3
        return 0 if _OUTCOMES[self.rule][1] is Next.NONE else 1

    def next_action(self, suspects: Sequence[str]) -> Next:
        """A node is drained only if the evidence singles it out, and a scheduler would read its name as one node."""
        action = _OUTCOMES[self.rule][1]
        is_each_at_fault = len(suspects) == 1 or self.rule is Rule.DEVICE_FAULT
        is_singled_out = is_each_at_fault and all(map(is_node_name, suspects))
        return Next.REVIEW if action is Next.DRAIN and not is_singled_out else action


def decide(evidence: Evidence) -> Decision:
    """Judge the bits. A run that would pass on them must also be quick enough."""
    decision = _decide_on_bits(evidence)
    is_slow = all(run.slow for run in evidence.runs)
    return Decision(Rule.SLOW) if decision.exit_code == 0 and is_slow else decision


def _decide_on_bits(evidence: Evidence) -> Decision:
    """Apply the first rule that fits."""
    reference, run = evidence.reference, evidence.runs[0]
    if any(each.shows_device_fault for each in evidence.runs):
        return Decision(Rule.SHARED_FAULT if evidence.fault_is_shared else Rule.DEVICE_FAULT)
    if reference.relation is Relation.DAMAGED:
        return Decision(Rule.DAMAGED)
    if evidence.guard:
        return Decision(_rule_for_guarded_job(evidence.guard, run))
    if evidence.has_known_answers:
        return Decision(_rule_for_known_answers(evidence))
    if reference.trust is Trust.SUPERSEDED and not evidence.is_split:
        return Decision(Rule.SUPERSEDED)
    if _matches(evidence):
        return Decision(_rule_for_equal_bits(evidence))
    if fault := _fault(evidence):
        return fault
    if evidence.is_split:
        return _split_replicas(evidence)
    if not all(each.finished for each in evidence.runs):
        return Decision(Rule.UNFINISHED)
    if not evidence.runs_agree:
        return Decision(Rule.RUNS_DISAGREE)
    if reference.trust is Trust.UNREPEATABLE:
        return Decision(Rule.NODES_DISAGREE)
    if not run.finite:
        return Decision(Rule.NONFINITE)
    if reference.trust in (Trust.CONTESTED, Trust.TIED):
        return Decision(Rule.BASELINE_CONTESTED if reference.trust is Trust.CONTESTED else Rule.TIE)
    if reference.relation in (Relation.MISSING, Relation.ITSELF):
        return Decision(_rule_for_first_run(evidence))
    is_unconfirmed = reference.relation is Relation.SAME_PLATFORM and len(evidence.runs) == 1
    if is_unconfirmed and not (evidence.strict and run.miscomputed):
        return Decision(Rule.DIFFERS)
    return Decision(Rule.ALLOWED_DRIFT if evidence.drift_is_allowed and run.meets_expectations else Rule.DRIFT)


def needs_rerun(evidence: Evidence, decision: Decision) -> bool:
    """Say whether one more run of the same job could change the decision, or tell whether a fault recurs."""
    if not evidence.can_rerun or evidence.has_known_answers or any(run.shows_device_fault for run in evidence.runs):
        return False
    if len(evidence.runs) > 1:
        # With no reference on this platform, a third run shows which of two is the odd one.
        is_tied = decision.rule is Rule.RUNS_DISAGREE and evidence.reference.relation is not Relation.SAME_PLATFORM
        return is_tied and evidence.strict and evidence.runs_compute_differently and len(evidence.runs) < QUORUM
    if decision.rule is Rule.SLOW or evidence.is_split:
        return True
    is_settled = decision.rule in (
        Rule.DAMAGED,
        Rule.SUPERSEDED,
        Rule.NO_BASELINE,
        Rule.NO_SECOND_NODE,
        Rule.NODES_DISAGREE,
    )
    if is_settled or evidence.peers_agree or _matches(evidence):
        return False
    return evidence.runs[0].finished or evidence.runs[0].miscomputed


def points_to_hardware(evidence: Evidence) -> bool:
    """Say whether a difference on equal inputs is one that a change of software would not give."""
    known = evidence.circumstances
    if known is None or known.flip is Flip.CLEAR:
        return True
    if known.has_known_change or known.flags_held is False:
        return False
    if known.flip is Flip.LOWEST_BIT or known.majority_gives_reference or known.device_failed:
        return True
    if known.operator_miscomputes:
        return True
    is_expected_to_repeat = known.known_to_repeat and known.flags_held is True and not known.carries_state
    return evidence.runs_compute_differently and is_expected_to_repeat and not known.looks_like_a_race


def _matches(evidence: Evidence) -> bool:
    reference = evidence.reference
    if reference.relation is Relation.ITSELF or reference.trust is Trust.UNREPEATABLE:
        return False
    return all(run.finished and run.finite and run.equal and run.replicas_agree for run in evidence.runs)


def _rule_for_equal_bits(evidence: Evidence) -> Rule:
    if not evidence.runs[0].meets_expectations:
        return Rule.UNMET
    return Rule.NO_SECOND_NODE if evidence.needs_second_node and evidence.reference.trust is Trust.OWN else Rule.MATCH


def _rule_for_guarded_job(result: GuardResult, run: Observed) -> Rule:
    """A confirmed fault is a device fault, and does not get here."""
    if alarm := result.alarm:
        return Rule.GUARD_FINDS_NONFINITE if alarm.verdict is Verdict.NONFINITE else Rule.GUARD_FINDS_NO_CAUSE
    if not result.has_checked:
        return Rule.GUARD_CHECKED_NOTHING
    return Rule.GUARD_FINDS_NOTHING if run.meets_expectations else Rule.UNMET


def _rule_for_known_answers(evidence: Evidence) -> Rule:
    if not all(run.finished for run in evidence.runs):
        return Rule.UNFINISHED
    if not all(run.equal and run.finite and run.replicas_agree for run in evidence.runs):
        return Rule.UNEXPLAINED_ANSWER
    return Rule.RIGHT_ANSWERS if evidence.runs[0].meets_expectations else Rule.UNMET


def _fault(evidence: Evidence) -> Decision | None:
    """A wrong bit counts even if the run later crashed, or turned to NaN."""
    reference = evidence.reference
    is_comparable = reference.relation is Relation.SAME_PLATFORM and evidence.strict
    if not (is_comparable and any(run.miscomputed for run in evidence.runs)):
        return None
    if reference.trust not in (Trust.CONFIRMED, Trust.OWN, Trust.UNCONFIRMED) or not points_to_hardware(evidence):
        return None
    is_steady = evidence.recurrence in (None, Recurrence.PERSISTENT) and not evidence.is_split
    if reference.trust is Trust.UNCONFIRMED and is_steady:
        return Decision(Rule.EITHER_NODE, evidence.recurrence)
    return Decision(Rule.CORRUPT, evidence.recurrence)


def _split_replicas(evidence: Evidence) -> Decision:
    """Replicas are given the same gradients, so on like platforms only a fault can make them differ."""
    if evidence.replica_blame is Blame.PLATFORM:
        return Decision(Rule.REPLICAS_DRIFT)
    if not evidence.strict:
        return Decision(Rule.REPLICAS_DIFFER)
    if not points_to_hardware(evidence):
        return Decision(Rule.REPLICAS_DRIFT, evidence.recurrence)
    has_recovered = evidence.recurrence is not None and any(run.replicas_agree for run in evidence.runs)
    rule = Rule.CORRUPT_REPLICA if evidence.replica_blame is Blame.ONE_NODE else Rule.EITHER_REPLICA
    return Decision(rule, Recurrence.TRANSIENT if has_recovered else evidence.recurrence)


def _rule_for_first_run(evidence: Evidence) -> Rule:
    reference = evidence.reference
    if reference.relation is Relation.MISSING and not evidence.may_create_baseline:
        return Rule.NO_BASELINE
    if not evidence.runs[0].meets_expectations:
        return Rule.UNMET
    if not evidence.fit_as_baseline:
        return Rule.UNFIT_AS_BASELINE
    if evidence.needs_second_node and reference.trust is not Trust.CONFIRMED:
        return Rule.NO_SECOND_NODE
    return Rule.IS_BASELINE if reference.relation is Relation.ITSELF else Rule.BASELINED
