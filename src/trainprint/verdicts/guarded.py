"""The words of a verdict on a guarded job."""

from trainprint.core.guard_result import Coverage, GuardResult
from trainprint.core.text import counted
from trainprint.core.verdict import Verdict
from trainprint.store.records import Run
from trainprint.store.store import Store
from trainprint.verdicts.causes import name_some


def guard_reason(result: GuardResult) -> str:
    coverage = result.coverage
    if result.alarm:
        return result.alarm.reason
    if result.has_checked:
        return f"Each of the {counted(coverage.replayed_operators, 'operator')} that ran twice gave the same bits."
    if result.turned_off:
        return f"The guard was off for some or all of the job. {result.turned_off}"
    if not coverage.steps:
        return (
            "Nothing was checked, since the guard saw no training step. It sees the Python processes that the command "
            "starts on this node, except with -I, -E or -S, and no step that a CUDA graph replays."
        )
    if not coverage.replayed_steps:
        return (
            f"Nothing was checked, since the job ended after {counted(coverage.steps, 'step')}, before a check was due."
        )
    return "Nothing was checked, since no operator of the sampled steps could be replayed."


def guard_notes(store: Store, run: Run) -> list[str]:
    if (result := run.guard) is None:
        return []
    notes = []
    if alarm := result.alarm:
        if alarm.verdict is Verdict.CORRUPT:
            notes.append(_last_clean(alarm.last_clean_step))
        if result.faults > 1:
            notes.append(f"The guard confirmed {result.faults:,} faults in all.")
        others = {each.verdict: each for each in reversed(result.alarms) if each.verdict is not alarm.verdict}
        notes += [f"Also {verdict}: {each.reason}" for verdict, each in others.items()]
        notes += [f"The guard was later turned off. {why}" for why in filter(None, [result.turned_off])]
    if script := reproducer_of(store, run):
        notes.append(f"This script repeats the operator, and needs only torch: {script}")
    notes += _coverage_notes(result.coverage)
    if result.overhead is not None and result.coverage.replayed_steps:
        notes.append(f"The guard added {result.overhead:.2%} to the job's time.")
    return [*notes, *result.notes]


def reproducer_of(store: Store, run: Run) -> str | None:
    has_operator = run.guard and run.guard.alarm and run.guard.alarm.operator
    paths = store.log_paths(run.run) if has_operator else []
    return next((path for path in paths if path.endswith("/reproduce.py")), None)


def _last_clean(step: int | None) -> str:
    if step is None:
        return "No earlier step was checked and found clean, so no checkpoint of this job is known to be sound."
    return f"The last step that was checked and found clean is {step:,}. Distrust the checkpoints after it."


def _coverage_notes(coverage: Coverage) -> list[str]:
    notes = []
    if rate := coverage.detectable_faults_per_step:
        often = f"{rate:.1f} times a step" if rate > 0.5 else f"once in {1 / rate:,.0f} steps"
        rolled = f"Rolled: {counted(coverage.rolled_products, 'product')}."
        notes.append(
            f"Replayed: {coverage.replayed_steps:,} of {counted(coverage.steps, 'step')} ({coverage.step_share:.2%}), "
            f"and {coverage.operator_share:.1%} of their operators. {rolled} "
            f"That catches a fault which strikes {often} or more often, in 19 jobs of 20."
        )
    if coverage.recomputed_operators:
        notes.append(f"Compared: {counted(coverage.recomputed_operators, 'operator')} that checkpointing recomputed.")
    if coverage.replica_checks:
        notes.append(f"Compared: the replicated weights, after {counted(coverage.replica_checks, 'step')}.")
    return [*notes, *(f"Left out, since {why}: {name_some(list(each))}." for why, each in coverage.left_out.items())]
