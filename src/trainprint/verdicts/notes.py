"""The notes beside a verdict: what was not seen, not compared, or is worth knowing."""

import shlex
from collections.abc import Mapping

from trainprint.core.verdict import Verdict
from trainprint.store.records import Check
from trainprint.verdicts.case import Case
from trainprint.verdicts.guarded import guard_notes
from trainprint.verdicts.probes import probe_notes
from trainprint.verdicts.rules import Decision, Rule
from trainprint.verdicts.speed import pace_of, step_time
from trainprint.verdicts.vote import QUORUM

STAYS_OPEN = "This stands until 'trainprint fleet clear'."


def notes_on(decision: Decision, case: Case, *, is_drill: bool) -> list[str]:
    run, group = case.subject.run, case.group
    comparison = case.subject.comparison
    notes = list(dict.fromkeys(note for each in case.attempt.runs for note in each.notes))
    notes += comparison.left_out if comparison else []
    if run.device_fault or run.workload.needs_no_baseline:
        notes += [*probe_notes(group.store, run), *guard_notes(group.store, run)]
        if decision.rule is Rule.RIGHT_ANSWERS and group.policy.check.max_slowdown is not None:
            notes.append("Speed was not compared, since the probe runs for a set time.")
        return [*notes, STAYS_OPEN] if run.device_fault and not is_drill else notes
    if case.damage:
        return notes
    if group.policy.needs_second_node and group.vote.voter_count == 1:
        notes.append("No other node ran this workload on this platform.")
    if decision.rule is Rule.MATCH and (note := _speed_note(case)):
        notes.append(note)
    if decision.verdict is Verdict.CORRUPT:
        bits = group.ballots(case.attempt)[0].bits
        if run is case.attempt.run and (others := len(group.vote.votes.get(bits, set()) - {run.lead_node})):
            notes.append(f"{others:,} more nodes have the same wrong bits: look for a cause that they share.")
        if not is_drill:
            notes.append(STAYS_OPEN)
    return notes


def notes_for_one_run(check: Check, case: Case, open_faults: Mapping[str, Check]) -> list[str]:
    """A fleet's table shows the node's open faults as rows of their own, and has no room for a command on each."""
    notes = []
    if faults := [fault for run_id, fault in open_faults.items() if run_id not in (check.run, check.rerun)]:
        notes.append(
            f"An earlier corrupt verdict still stands against {check.node}, from run {faults[-1].run}. Once the node "
            f"is repaired: trainprint fleet clear {shlex.quote(check.node)} --reason TEXT"
        )
    comparison = case.subject.comparison if case.reference_run else case.disagreement
    place = comparison.divergence if comparison and comparison.origin == "computation" else None
    if check.exit_code == 1 and place and place.step >= case.subject.run.first_step:
        notes.append(f"To look for the operator: trainprint explain {check.run}")
    return notes


def _speed_note(case: Case) -> str | None:
    run, group, limit = case.attempt.run, case.group, case.group.policy.check.max_slowdown
    if limit is None or (group.pace and group.pace.source == "its peers"):
        return None
    others = [peer for peer in group.timed_peers if peer.lead_node != run.lead_node]
    if others and (pace := pace_of(others, limit, "")).is_exceeded_by(run):
        return (
            f"A step takes {step_time(run):,.1f} ms here and {pace.typical_ms:,.1f} ms on {others[0].lead_node}. "
            f"It takes {QUORUM} nodes to judge speed by peers."
        )
    return None if group.pace else "Speed was not compared, since the baseline ran on other hardware."
