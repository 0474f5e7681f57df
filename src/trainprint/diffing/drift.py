"""Finds out which kind a drift is, on the node that drifted and while its code and data are at hand."""

from trainprint.core.diff_result import Diff
from trainprint.core.progress import announce
from trainprint.diffing.ladder import diff_sides
from trainprint.diffing.side import Side
from trainprint.store.baselines import Baselines
from trainprint.store.diffs import add_diff, claim_diff, stored_diff
from trainprint.store.records import Run
from trainprint.store.sketches import is_calibrated
from trainprint.store.store import Store


def diff_drift(store: Store, baseline: Run, run: Run) -> Diff:
    """Diff a run that this process has just made, and store the answer for every run with its bits."""
    announce("the bits differ from the calibrated baseline's: finding out whether that is rounding")
    # The baseline's command comes from the store, and nobody asked for that to be run.
    diff = diff_sides(Side(store, baseline, may_replay=False), Side(store, run, is_fresh=True))
    add_diff(store, baseline, run, diff)
    return diff


def diff_if_first_to_drift(store: Store, run: Run) -> None:
    """A fleet is judged later and elsewhere, where its job may not be able to run."""
    baseline = Baselines.of(store, run.workload).nearest(run.platform)
    if baseline is None or baseline.fingerprint == run.fingerprint or not is_calibrated(store, baseline.run):
        return
    # On an unchanged platform, a built-in workload's difference is a fault and no drift.
    if run.unfit_as_baseline or not (run.is_users_code or baseline.platform.changes_to(run.platform)):
        return
    reference = store.run(baseline.run)
    if stored_diff(store, reference, run) is None and claim_diff(store, reference, run):
        diff_drift(store, reference, run)
