"""A decision in words: what was found, and what to do about it."""

from collections.abc import Mapping
from typing import Any

from trainprint.store.baselines import all_baselines, workload_changes
from trainprint.store.records import Run
from trainprint.verdicts.case import Case
from trainprint.verdicts.rules import Decision
from trainprint.verdicts.speed import slowdown

RECURRENCES = {
    "transient": "Of two runs, one matched the baseline and one did not: the fault comes and goes.",
    "persistent": "A rerun gave the same wrong bits.",
    "intermittent": "A rerun gave other wrong bits.",
    None: "There is no finished rerun to tell whether it recurs.",
}
# The relative spacing of each precision's numbers: one rounding moves a value by up to half of it.
ROUNDING = {"fp32": 2**-23, "tf32": 2**-10, "fp16": 2**-10, "bf16": 2**-7, "fp8": 2**-3}


def reason(decision: Decision, case: Case) -> str:
    run, baseline, comparison = case.suspect.run, case.baseline, case.suspect.comparison
    difference = comparison.reason if comparison else ""
    match decision.rule:
        case "damaged":
            return (
                f"{case.damage}. Nothing was compared. Restore the file; or delete it, record a run on a node that you "
                "trust, and promote that."
            )
        case "no_baseline":
            return (
                f"This workload has no baseline, and baseline.missing=fail.{_nearest_workload(case)} To accept this "
                f"run: trainprint baseline promote {run.run}"
            )
        case "match":
            inherited = f" This platform is new ({format_changes(case.changes)})." if case.changes else ""
            return f"All {sum(rank['tensors'] for rank in run.ranks):,} digests equal the baseline's.{inherited}"
        case "slow":
            assert case.baseline_run is not None
            runs = [each.run for each in (case.first, case.second) if each]
            figures = " and, on a rerun, ".join(f"{slowdown(each, case.baseline_run):.0%}" for each in runs)
            limit = case.policy.check.max_slowdown
            return f"The bits match, but steps take {figures} longer than the baseline's (check.max_slowdown={limit})."
        case "unmet":
            return f"An expectation of yours fails: {next(o for o in case.first.outcomes.users if not o.success)}."
        case "corrupt":
            return f"{difference} {RECURRENCES[decision.recurrence]}"
        case "replicas":
            assert case.split is not None
            recurs = {"transient": " In one run of two they agreed.", "persistent": " A rerun gave the same bits."}
            return case.split.words + recurs.get(decision.recurrence or "", "")
        case "either_node":
            assert baseline is not None
            return (
                f"{difference} {run.node} repeats these bits, and the baseline is {baseline.node}'s alone, so either "
                "may be at fault. Run a third node."
            )
        case "unfinished":
            return _unfinished(case)
        case "runs_disagree":
            assert case.between_runs is not None
            return f"Two runs on this node disagree. {case.between_runs.reason} 'trainprint audit' looks for the cure."
        case "differs_without_rerun":
            return f"It differs from the baseline on the same platform. {difference}"
        case "nonfinite":
            return _nonfinite(run)
        case "drift" | "allowed_drift":
            return f"{_drift(case)} {difference}{_drift_size(case)} {_drift_advice(decision, case)}"
        case "unfit":
            return f"This workload has no baseline, and this run cannot be one: {run.unfit_as_baseline}."
        case "itself":
            return "This run is the baseline, so nothing was compared."
    agreed = "Two runs agree, and the first" if case.second else "This run"
    return f"{agreed} is now the workload's baseline. Nothing was compared with it yet.{_nearest_workload(case)}"


def format_changes(changes: Mapping[str, list[Any]], most: int = 4) -> str:
    words = [f"{name}: {shown(before)} -> {shown(after)}" for name, (before, after) in changes.items()]
    return "; ".join(words[:most]) + (f"; and {len(words) - most} more" if len(words) > most else "")


def shown(value: Any) -> str:
    return "unset" if value is None else str(value)


def format_size(size: float | None, precision: str | None) -> str:
    if size is None:
        return ""
    rounding = f"; one rounding in {precision} is {ROUNDING[precision]:.1e}" if precision in ROUNDING else ""
    return f" Loss and norms differ by at most {size:.1e}, relatively{rounding}."


def _unfinished(case: Case) -> str:
    for label, examined in (("run", case.first), ("rerun", case.second)):
        if examined and not examined.run.complete:
            logs = list(case.store.logs(examined.run.run))
            kept = f" Its log is {logs[0]}" if len(logs) == 1 else f" Its logs are beside {logs[0]}" if logs else ""
            return f"The {label} did not finish: {(examined.run.error or examined.run.status).rstrip('.')}.{kept}"
    if case.first.run.dry:
        return "The dry run took its one step, which is too little to pass. Run again without dry_run."
    assert case.baseline_run is not None
    last = min(each.run.last_step for each in (case.first, case.second) if each)
    return f"The training stopped after step {last}, and the baseline goes on to {case.baseline_run.last_step}."


def _nonfinite(run: Run) -> str:
    steps = [step for step, loss in enumerate(run.losses, run.first_step) if loss is not None and loss - loss != 0]
    where = f"the loss, first at step {steps[0]}" if steps else "the weights"
    return f"There is NaN or infinity in {where}. Look at the learning rate, the precision and the data."


def _drift(case: Case) -> str:
    repeats = "Two runs agree with each other, but not" if case.second else "The run does not agree"
    changed = f"Changed: {format_changes(case.changes)}." if case.changes else "No recorded field has changed."
    return f"{repeats} with the baseline. {changed}"


def _drift_size(case: Case) -> str:
    comparison = case.first.comparison
    return format_size(comparison.size if comparison else None, case.first.run.workload.get("precision"))


def _drift_advice(decision: Decision, case: Case) -> str:
    if decision.rule == "allowed_drift":
        return "check.allow_drift accepts that."
    stands = case.why_drift_stands() if case.policy.check.allow_drift else None
    refusal = f"check.allow_drift does not accept it: {stands}. " if stands else ""
    return f"{refusal}If the change is meant: trainprint baseline promote {case.first.run.run}"


def _nearest_workload(case: Case) -> str:
    """A changed setting makes a new workload, which would otherwise pass unnoticed as a first run."""
    workload = case.first.run.workload
    others = [(workload_changes(known.workload, workload), known) for known in all_baselines(case.store)[0]]
    nearest = min((other for other in others if other[0]), key=lambda other: len(other[0]), default=None)
    return f" The nearest known workload is '{nearest[1].name}' ({format_changes(nearest[0])})." if nearest else ""
