"""A ruling in words. Nodes with the same ruling get the same words, so that a table can say them once."""

import statistics

from trainprint.comparison.runs import Comparison
from trainprint.core.errors import DamagedFileError
from trainprint.fleet.group import Group
from trainprint.fleet.voting import QUORUM, Ruling
from trainprint.store.records import Run
from trainprint.verdicts.reasons import RECURRENCES, format_changes, format_size
from trainprint.verdicts.speed import timed_steps

COMPARED = ("corrupt", "differs", "drift", "allowed_drift", "baseline_suspect", "either_node", "damaged", "unfinished")
"""The rules whose words need the comparison with the run that they name."""


def reason(
    ruling: Ruling, run: Run, group: Group, comparison: Comparison | DamagedFileError | None, recurrence: str | None
) -> str:
    if group.damage or isinstance(comparison, DamagedFileError):
        return f"{group.damage or comparison}. Nothing was compared."
    tally, baseline = group.tally, group.baseline
    difference = comparison.reason if comparison else ""
    agree = f"{len(tally.votes.get(run.fingerprint or '', ())):,} of {tally.voters:,} nodes on this platform"
    promote = f"trainprint baseline promote {tally.majority.run if tally.majority else run.run}"
    match ruling.rule:
        case "match":
            return "Every digest equals the baseline's."
        case "baselined":
            return f"{agree} agree, and their bits are now the workload's baseline."
        case "corrupt":
            return f"{difference} {RECURRENCES[recurrence]}"
        case "differs":
            cure = "" if run.workload.get("determinism") == "strict" else " Determinism was not strict."
            return (
                f"It differs from its peers or its baseline, but not so that the hardware is shown. {difference}{cure}"
            )
        case "slow":
            assert group.pace is not None
            own, typical = statistics.median(timed_steps(run)), group.pace[0]
            return (
                f"The bits match, but a step takes {own:,.1f} ms, against {typical:,.1f} ms for its peers "
                f"(check.max_slowdown={group.policy.check.max_slowdown})."
            )
        case "drift" | "allowed_drift":
            size = format_size(comparison.size if comparison else None, run.workload.get("precision"))
            advice = (
                "check.allow_drift accepts that." if ruling.rule == "allowed_drift" else f"If it is meant: {promote}"
            )
            if ruling.rule == "drift" and group.policy.check.allow_drift:
                advice = f"check.allow_drift does not accept it: {group.why_drift_stands}. {advice}"
            who = f"{agree} agree with each other, but not" if tally.majority else "It does not agree"
            return f"{who} with the baseline. Changed: {format_changes(group.changes)}. {difference}{size} {advice}"
        case "baseline_suspect":
            return (
                f"{agree} agree with each other, but not with the baseline, so the baseline or an unrecorded change is "
                f"the suspect. {difference} If the nodes are right: {promote}"
            )
        case "either_node":
            assert baseline is not None
            return f"{difference} The baseline is {baseline.node}'s alone, so either may be at fault. Run a third node."
        case "own_baseline" if baseline and not baseline.provisional:
            return "This run is the baseline itself, so nothing was compared. Run the node again."
        case "own_baseline":
            return "The baseline is this node's own, and no other node bears it out. Run more nodes, or promote it."
        case "all_disagree":
            return f"No two of {tally.voters:,} nodes agree, so the workload does not repeat. Try 'trainprint audit'."
        case "own_runs_disagree":
            return "This node's own runs disagree, and no other node is on its platform. Try 'trainprint audit'."
        case "tie":
            return f"The {tally.voters:,} nodes on this platform disagree, and none has a majority. Run more nodes."
        case "too_few":
            return f"There is no baseline, and a vote takes {QUORUM} nodes on one platform. To trust it: {promote}"
        case "no_baseline":
            return f"{agree} agree, but there is no baseline, and baseline.missing=fail. To accept them: {promote}"
        case "unfit":
            return f"{agree} agree, but their runs cannot be a baseline: {run.unfit_as_baseline}."
        case "nonfinite":
            return "There is NaN or infinity in the loss or the weights. Look at the precision and the data."
        case "outdated" | "bygone":
            return "The baseline has moved since this run. Run the node again."
    return difference if run.complete else unfinished(run)


def unfinished(run: Run) -> str:
    if run.status == "unavailable":
        return f"Nothing was run: {(run.error or '').rstrip('.')}."
    return f"The run did not finish: {(run.error or run.status).rstrip('.')}."
