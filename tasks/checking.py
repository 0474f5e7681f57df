"""The tasks from a stored run to a reported verdict."""

from trainprint.report.pages import with_page
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.task import in_flow, task
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import judge
from trainprint.verdicts.policy import Policy


@task
def check_against_baseline(store: Store, run_ids: list[str], policy: Policy, *, can_rerun: bool) -> Check | None:
    """Judge a run, given with its reruns. Return None if it must be run again first."""
    run, *reruns = map(store.run, run_ids)
    return judge(store, Attempt(run, reruns, can_rerun=can_rerun), policy)


@task
def report(store: Store, check: Check) -> Check:
    check = with_page(store, check)
    store.add_check(check)
    if in_flow():
        from trainprint.tasks.artifacts import publish_check

        publish_check(store, check)
    return check
