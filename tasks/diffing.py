"""The tasks that calibrate a run, and that diff two."""

from contextlib import suppress

from trainprint.core.diff_result import Diff
from trainprint.core.errors import StoreError
from trainprint.core.progress import announce
from trainprint.diffing.drift import diff_drift
from trainprint.diffing.ladder import diff_sides
from trainprint.diffing.side import Side
from trainprint.report.pages import with_diff_page
from trainprint.store.diffs import add_diff
from trainprint.store.store import Store
from trainprint.tasks.task import task


@task
def calibrate(store: Store, run_id: str) -> None:
    side = Side(store, store.run(run_id), is_fresh=True)
    side.calibrate()
    if failure := side.sketches("fp64").failure:
        announce(f"run {run_id} is calibrated without the fp64 rung, and so more coarsely: {failure}")


@task
def diff_against_baseline(store: Store, baseline_id: str, run_id: str) -> None:
    diff_drift(store, store.run(baseline_id), store.run(run_id))


def diff_and_report(store: Store, one: Side, other: Side) -> Diff:
    diff = diff_sides(one, other)
    # The answer is worth printing even where the store can only be read.
    with suppress(StoreError):
        if one.store is other.store is store:
            add_diff(store, one.run, other.run, diff)
        diff = with_diff_page(store, diff, one.run, other.run)
    return diff
