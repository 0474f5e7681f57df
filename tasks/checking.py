"""The tasks from a stored run to a reported verdict."""

from dataclasses import replace

from trainprint.core.errors import StoreError
from trainprint.core.progress import announce
from trainprint.core.verdict import Next
from trainprint.report.pages import with_page
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.task import in_flow, task
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import judge
from trainprint.verdicts.notes import STAYS_OPEN
from trainprint.verdicts.policy import Policy
from trainprint.verdicts.saved_states import save_check


@task
def check_against_baseline(store: Store, run_ids: list[str], policy: Policy, *, can_rerun: bool) -> Check | None:
    """Judge a run, given with its reruns. Return None if it must be run again first."""
    run, *reruns = map(store.run, run_ids)
    return judge(store, Attempt(run, reruns, can_rerun=can_rerun), policy)


@task
def report(store: Store, check: Check) -> Check:
    check = store_check(store, check)
    if in_flow():
        from trainprint.tasks.artifacts import publish_check

        publish_check(store, check)
    return check


def store_check(store: Store, check: Check) -> Check:
    """Store the verdict and its page. If the store fails, the verdict says so, and a pass exits 3."""
    check = with_page(store, check)
    try:
        store.add_check(check)
    except StoreError as error:
        announce(why := f"This verdict could not be stored: {error}.")
        notes = [note for note in check.notes if note != STAYS_OPEN]
        check = replace(check, notes=[*notes, f"{why} Once the store is mended: trainprint check {check.run}"])
        return check if check.exit_code else replace(check, exit_code=3, next=Next.RETRY)
    try:
        save_check(store, check)
    except StoreError as error:
        announce(why := f"'trainprint health' will not know of this verdict before the next fleet check: {error}.")
        return replace(check, notes=[*check.notes, why])
    return check
