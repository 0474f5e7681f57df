"""Puts a decision into words. Nodes with the same evidence get the same words, so that a table can list them once."""

from typing import Any, assert_never

from trainprint.core.errors import DamagedFileError, LostBaselineError
from trainprint.core.places import Flip
from trainprint.core.platform import Changes
from trainprint.core.verdict import Recurrence
from trainprint.store.records import Run
from trainprint.verdicts.case import Case
from trainprint.verdicts.causes import USE_RUN_DIR, explain_leftovers
from trainprint.verdicts.guarded import guard_reason
from trainprint.verdicts.probes import all_exact, unexplained
from trainprint.verdicts.rules import Blame, Decision, Rule
from trainprint.verdicts.speed import step_time
from trainprint.verdicts.vote import QUORUM, Relation

# The relative spacing of each precision's numbers: one rounding moves a value by up to half of it.
_ROUNDING = {"fp32": 2**-23, "tf32": 2**-10, "fp16": 2**-10, "bf16": 2**-7, "fp8": 2**-3}
_MAX_CHANGES_NAMED = 4
_MAX_RANKS_NAMED = 8
_SETTLE = "To settle it, run the same job on two more nodes, and then: trainprint fleet check"
_FLIP = "Just one bit differs at first, as in a hardware fault, so do not accept it."
_WEAK_FLIP = (
    "Just one bit differs at first. In a tensor this small or coarse, a change of software and a hardware fault look "
    "alike, so do not accept it yet."
)
_REPLICA_CAUSES = {
    "gradient": (
        "The gradients were probably never reduced, as when the forward pass goes around the DDP wrapper, or the step "
        "is taken under no_sync()."
    ),
    "weight": "Look for code that changes the weights or the optimizer on some ranks only.",
}
_AUDIT = "'trainprint audit' looks for the cause."


def reason(decision: Decision, case: Case) -> str:
    run, group = case.subject.run, case.group
    difference = case.subject.comparison.reason if case.subject.comparison else ""
    match decision.rule:
        case Rule.MATCH:
            inherited = f" This platform is new ({format_changes(group.changes)})." if group.changes else ""
            return f"{_equal_digests(case)}{inherited}"
        case Rule.BASELINED:
            return (
                f"{_who_agrees(case)} is now the baseline. Nothing was compared with it yet.{_nearest_workload(case)}"
            )
        case Rule.IS_BASELINE:
            return "This run is the baseline, so nothing was compared."
        case Rule.CORRUPT:
            replayed = case.replayed_fault if run.is_users_code else None
            return " ".join(filter(None, [difference, replayed, _recurrence(decision, case)]))
        case Rule.CORRUPT_REPLICA | Rule.REPLICAS_DRIFT | Rule.REPLICAS_DIFFER | Rule.EITHER_REPLICA:
            return _replicas(decision, case)
        case Rule.DEVICE_FAULT | Rule.SHARED_FAULT if run.guard:
            return guard_reason(run.guard)
        case (
            Rule.GUARD_FINDS_NOTHING
            | Rule.GUARD_FINDS_NONFINITE
            | Rule.GUARD_FINDS_NO_CAUSE
            | Rule.GUARD_CHECKED_NOTHING
        ):
            assert run.guard is not None
            return guard_reason(run.guard)
        case Rule.DEVICE_FAULT | Rule.SHARED_FAULT:
            assert run.device_fault is not None
            what = "The device" if decision.rule is Rule.DEVICE_FAULT else "A link or a device"
            return f"{what} is faulty: {run.device_fault.reason.removesuffix('.')}."
        case Rule.RIGHT_ANSWERS:
            assert run.probe is not None
            return all_exact(run.probe)
        case Rule.UNEXPLAINED_ANSWER:
            return unexplained(run.probe)
        case Rule.SLOW:
            assert group.pace is not None
            times = " and, on a rerun, ".join(f"{step_time(each.run):,.1f} ms" for each in case.examined)
            return (
                f"The bits pass, but a step takes {times}, against {group.pace.typical_ms:,.1f} ms for "
                f"{group.pace.source}. The limit is {group.pace.max_slowdown:.0%} longer (check.max_slowdown)."
            )
        case Rule.UNMET:
            return _unmet(case)
        case Rule.NONFINITE:
            return _nonfinite(case)
        case Rule.DRIFT | Rule.ALLOWED_DRIFT:
            return _drift(decision, case)
        case Rule.RUNS_DISAGREE:
            assert case.disagreement is not None
            who = "Two runs on this node disagree"
            if len(case.examined) > 2:
                who = "Three runs on this node do not all agree"
            return f"{who}. {case.disagreement.reason} {_why_runs_disagree(case)}"
        case Rule.NODES_DISAGREE if group.vote.node_count > 1:
            return f"No two of {group.vote.voter_count:,} nodes agree, so the workload does not repeat. {_AUDIT}"
        case Rule.NODES_DISAGREE:
            return f"This node's own runs disagree, and no other node is on its platform. {_AUDIT}"
        case Rule.DIFFERS:
            mode = "" if run.workload.is_strict else " The run was not made with deterministic algorithms."
            return f"It differs from {_reference_name(case)} on the same platform. {difference}{mode}"
        case Rule.DAMAGED:
            return _damaged(case)
        case Rule.UNFINISHED:
            return _unfinished(case)
        case Rule.SUPERSEDED:
            return "The baseline has moved since this run was made. Run the node again."
        case Rule.NO_BASELINE:
            nearest = _nearest_workload(case)
            return f"This workload has no baseline, and baseline.missing=fail.{nearest} To accept it: {_promote(case)}"
        case Rule.UNFIT_AS_BASELINE:
            return f"This workload has no baseline, and this run cannot be one: {case.candidate.unfit_as_baseline}."
        case Rule.NO_SECOND_NODE:
            return _no_second_node(case)
        case Rule.EITHER_NODE:
            assert case.reference_run is not None
            return (
                f"{difference} Only {case.reference_run.lead_node} has given the baseline's bits, so either node may "
                "be at fault. Run a third node."
            )
        case Rule.BASELINE_CONTESTED:
            is_flip = run.faulted or case.flip in (Flip.CLEAR, Flip.LOWEST_BIT)
            accept = "" if is_flip else f" If the nodes are right: {_promote(case)}"
            return (
                f"{_agreeing_nodes(case)} agree with each other, but not with the baseline. Suspect the baseline or an "
                f"unrecorded change. {difference}{accept}"
            )
        case Rule.TIE:
            voters = group.vote.voter_count
            return f"The {voters:,} nodes on this platform disagree, and none has a majority. Run more nodes."
        case _:
            assert_never(decision.rule)


def format_changes(changes: Changes) -> str:
    words = [f"{name}: {_format_value(before)} -> {_format_value(after)}" for name, (before, after) in changes.items()]
    more = f"; and {len(words) - _MAX_CHANGES_NAMED} more" if len(words) > _MAX_CHANGES_NAMED else ""
    return "; ".join(words[:_MAX_CHANGES_NAMED]) + more


def _format_value(value: Any) -> str:
    return "unset" if value is None else str(value)


def _equal_digests(case: Case) -> str:
    run, comparison = case.attempt.run, case.examined[0].comparison
    if comparison and case.reference_run and case.reference_run.fingerprint != run.fingerprint:
        return comparison.reason
    return f"All {sum(rank.tensors for rank in run.ranks):,} digests equal the baseline's."


def _reference_name(case: Case) -> str:
    if case.group.baseline and case.reference.run == case.group.baseline.run:
        return "the baseline"
    return "its peers" if case.group.vote.node_count > 1 else "this node's other runs"


def _agreeing_nodes(case: Case) -> str:
    vote = case.group.vote
    count = len(vote.votes.get(case.group.ballots(case.attempt)[0].bits, ()))
    return f"{count:,} of {vote.voter_count:,} nodes on this platform"


def _who_agrees(case: Case) -> str:
    if case.peers_agree:
        return f"{_agreeing_nodes(case)} agree, and one of their runs"
    return "Two runs agree, and the first" if case.attempt.reruns else "This run"


def _promote(case: Case) -> str:
    return f"trainprint baseline promote {case.candidate.run}"


def _recurrence(decision: Decision, case: Case) -> str:
    match decision.recurrence:
        case Recurrence.TRANSIENT if len(case.examined) > 2:
            return "Of three runs, two agree and one does not: the fault comes and goes."
        case Recurrence.TRANSIENT:
            return f"Of two runs, one matched {_reference_name(case)} and one did not: the fault comes and goes."
        case Recurrence.PERSISTENT:
            return "A rerun gave the same wrong bits."
        case Recurrence.INTERMITTENT:
            return "A rerun gave other wrong bits."
    return "There is no finished rerun to tell whether it recurs."


def _replicas(decision: Decision, case: Case) -> str:
    assert case.split is not None
    run, split = case.subject.run, case.split.split
    named = ", ".join(f"rank {rank} on {run.rank(rank).host}" for rank in split.suspects[:_MAX_RANKS_NAMED])
    sentences = [f"The replicas must hold the same bits, but they differ from {split.divergence.describe()}."]
    if len(split.suspects) > 1:
        sentences.append(f"These differ from each other, and nothing tells which is wrong: {named}.")
    else:
        sentences.append(f"The one that differs is {named}.")
    if case.split.blame is Blame.PLATFORM:
        sentences.append(f"They run on different platforms ({split.unlike}): make them alike.")
    elif decision.rule is Rule.REPLICAS_DRIFT:
        sentences.append(_REPLICA_CAUSES.get(split.divergence.kind, _REPLICA_CAUSES["weight"]))
        sentences.append("The hardware is not ruled out.")
    elif decision.rule is Rule.EITHER_REPLICA:
        sentences.append("Check each host on its own, or add a third.")
    if decision.recurrence is Recurrence.TRANSIENT:
        sentences.append("In one run of two they agreed.")
    elif decision.recurrence is Recurrence.PERSISTENT:
        sentences.append("A rerun gave the same bits.")
    return " ".join(sentences)


def _damaged(case: Case) -> str:
    if isinstance(case.damage, LostBaselineError):
        return f"Nothing was compared: {case.damage}."
    if not isinstance(case.damage, DamagedFileError):
        return f"The workload has no baseline, and this run could not be made one: {case.damage}."
    return (
        f"{case.damage}. Nothing was compared. Restore the file, or else delete it, record a run on a node that you "
        "trust, and make that run the baseline."
    )


def _unfinished(case: Case) -> str:
    for run in case.attempt.runs:
        if not run.complete:
            failure = describe_failure(run, "run" if run is case.attempt.run else "rerun")
            comparison = case.subject.comparison
            difference = comparison.reason if comparison and comparison.origin == "computation" else None
            leftovers = explain_leftovers(case.attempt.run, case.attempt.reruns)
            return " ".join(filter(None, [failure, difference, leftovers])) + _where_logs_are(case, run)
    if case.attempt.run.dry:
        return "A dry run takes one step, which is too little to pass. Run again without dry_run."
    assert case.reference_run is not None
    last = min(run.last_step for run in case.attempt.runs)
    return f"The training stopped after step {last}, but the baseline ends at step {case.reference_run.last_step}."


def describe_failure(run: Run, noun: str = "run") -> str:
    cause = (run.error or run.status).rstrip(".")
    if run.status == "unavailable":
        return f"Nothing was run: {cause}."
    return f"The {noun} {'is incomplete' if run.status == 'incomplete' else 'did not finish'}: {cause}."


def _where_logs_are(case: Case, run: Run) -> str:
    logs = [path for path in case.group.store.log_paths(run.run) if path.endswith(".log")]
    if not logs:
        return ""
    return f" Its log is {logs[0]}" if len(logs) == 1 else f" Its logs are beside {logs[0]}"


def _unmet(case: Case) -> str:
    if failed := next((outcome for outcome in case.examined[0].expectations if not outcome.success), None):
        return f"One of your expectations failed: {failed}."
    if case.examined[0].run.findings is None:
        return "The run was not examined for findings, since an earlier release stored it. Record it again."
    codes = ", ".join(finding.code for finding in case.findings)
    return f"The run has findings, and check.findings=fail: {codes}. check.ignore=[CODE] accepts one that is meant."


def _nonfinite(case: Case) -> str:
    """A rerun that agrees has measured every tensor around that step, so it knows best where the NaN began."""
    run = next((each for each in reversed(case.attempt.runs) if each.first_nonfinite), case.subject.run)
    return f"{run.where_nonfinite} 'trainprint explain' names the operator that made it."


def _no_second_node(case: Case) -> str:
    if case.group.baseline is None:
        return f"There is no baseline, and a vote takes {QUORUM} nodes on one platform. To trust it: {_promote(case)}"
    if case.reference.relation is Relation.ITSELF and not case.group.baseline.provisional:
        return "This run is the baseline itself, so nothing was compared. Run the node again."
    return "The baseline is this node's own, and no other node has confirmed it. Run more nodes, or promote it."


def _drift(decision: Decision, case: Case) -> str:
    comparison, changes = case.examined[0].comparison, case.group.changes
    assert comparison is not None
    if case.peers_agree:
        who = f"{_agreeing_nodes(case)} agree with each other, but not"
    else:
        who = "Two runs agree with each other, but not" if case.attempt.reruns else "The run does not agree"
    sentences = [f"{who} with {_reference_name(case)}."]
    sentences.append(f"Changed: {format_changes(changes)}." if changes else "No field of the platform has changed.")
    sentences.append(comparison.reason)
    is_unexplained = case.reference.relation is Relation.SAME_PLATFORM
    sentences += case.causes.sentences(only_known=not is_unexplained)
    if case.diff:
        sentences.append(f"The result of diff is '{case.diff.result}'. {case.diff.reason}")
    elif comparison.size is not None:
        precision = case.attempt.run.workload.get("precision")
        rounding = f"; one rounding in {precision} is {_ROUNDING[precision]:.1e}" if precision in _ROUNDING else ""
        sentences.append(
            f"The relative difference of the loss and the norms is at most {comparison.size:.1e}{rounding}."
        )
    if decision.rule is Rule.ALLOWED_DRIFT:
        return " ".join([*sentences, "check.allow_drift accepts that."])
    if case.group.policy.check.allow_drift and (refusal := case.why_drift_is_refused()):
        sentences.append(f"check.allow_drift does not accept it: {refusal}.")
    if case.attempt.run.faulted or (case.flip and not (case.flip is Flip.WEAK and case.peers_agree)):
        is_weak = case.flip is Flip.WEAK and not case.attempt.run.faulted
        return " ".join([*sentences, _WEAK_FLIP if is_weak else _FLIP, _SETTLE])
    if is_unexplained and comparison.origin == "computation":
        sentences += [_hardware_is_not_ruled_out(case), f"{_SETTLE}."]
    if case.diff is None:
        sentences.append("'trainprint diff' tells rounding from a bug.")
    return " ".join([*sentences, f"If the change is intended: {_promote(case)}"])


def _why_runs_disagree(case: Case) -> str:
    if leftovers := explain_leftovers(case.attempt.run, case.attempt.reruns):
        return leftovers
    sentences = case.causes.sentences(only_known=False)
    if case.disagreement and case.disagreement.origin == "initial_state":
        # A checkpoint that C code reads, as safetensors does, is not seen.
        sentences.append(f"The rerun may have resumed from what the first run saved. {USE_RUN_DIR}")
    if case.disagreement and case.disagreement.origin == "computation" and case.evidence.strict:
        sentences.append(_hardware_is_not_ruled_out(case))
    return " ".join([*sentences, _AUDIT])


def _hardware_is_not_ruled_out(case: Case) -> str:
    if case.causes.has_known_change:
        return "The change may explain it, but the hardware is not ruled out."
    return "The cause is unknown, and the hardware is not ruled out. 'trainprint probe' tests the device by itself."


def _nearest_workload(case: Case) -> str:
    """A changed setting makes a new workload, which would otherwise pass unnoticed as a first run."""
    if (nearest := case.group.nearest_workload) is None:
        return ""
    changes = nearest.workload.changes_to(case.attempt.run.workload)
    return f" The nearest known workload is '{nearest.name}' ({format_changes(changes)})."
