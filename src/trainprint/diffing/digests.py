"""The first rung of `diff`: what the two stored traces settle, with no replay."""

from trainprint.comparison.runs import compare_runs
from trainprint.core.diff_result import Diff, TensorError
from trainprint.core.places import WHOLE_MODEL, Divergence, Flip
from trainprint.diffing.side import Side
from trainprint.store.records import Run
from trainprint.store.traces import StoredTrace


def settle_by_digests(one: Side, other: Side) -> Diff | None:
    runs = one.run, other.run
    for run in runs:
        if not run.complete:
            return Diff("inconclusive", f"Run {run.run} is {run.status} after step {run.last_step}: {run.error}.")
    comparison = compare_runs(StoredTrace(one.store, one.run), StoredTrace(other.store, other.run))
    if comparison.equal:
        return Diff("equal", comparison.reason, resolution=0.0, notes=comparison.notes)
    if one.run.first_step != other.run.first_step:
        starts = f"One run starts at step {one.run.first_step} and the other at step {other.run.first_step}"
        return Diff("inconclusive", f"{starts}. Start both from the same checkpoint.")
    if comparison.divergence and comparison.flip is Flip.CLEAR:
        reason = f"A single bit flipped, at {comparison.divergence.describe()}. That is no rounding: test the hardware."
        return Diff("different", reason, _at(comparison.divergence))
    if (one.run.replica_split is None) != (other.run.replica_split is None):
        run = one.run if one.run.replica_split else other.run
        assert run.replica_split is not None
        place = run.replica_split.divergence
        reason = f"The replicas of run {run.run} part at {place.describe()}. Look at how its gradients are reduced."
        return Diff("different", reason, _at(place))
    if one.run.nonfinite and other.run.nonfinite:
        return Diff("inconclusive", "Both runs reach NaN or infinity. Set steps to end them before that.")
    if comparison.divergence is None and len(one.run.ranks) == len(other.run.ranks):
        if one.run.last_step != other.run.last_step and is_cut_short(*runs):
            reason = (
                f"Every digest is equal up to step {min(run.last_step for run in runs)}, where one run was stopped."
            )
            return Diff("equal", reason, resolution=0.0, notes=comparison.notes)
        return Diff("inconclusive", comparison.reason)
    return None


def is_cut_short(one: Run, other: Run) -> bool:
    """Say whether the shorter run ended because it was told to, and not because its training did."""
    shorter = min(one, other, key=lambda run: run.last_step)
    return shorter.dry or shorter.workload.get("steps") == shorter.last_step


def _at(place: Divergence) -> TensorError:
    module = place.tensor if place.kind == "activation" else place.tensor.rpartition(".")[0]
    return TensorError(place.step, place.kind, place.tensor, module or WHOLE_MODEL)
