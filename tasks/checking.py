"""The tasks from a stored run to a reported verdict."""

from trainprint.report.pages import with_page
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.task import in_flow, task
from trainprint.verdicts.case import Policy
from trainprint.verdicts.judge import judge


@task
def check_against_baseline(
    store: Store, run_id: str, rerun_id: str | None, policy: Policy, *, can_rerun: bool
) -> Check | None:
    """None when a rerun is needed first."""
    rerun = store.run(rerun_id) if rerun_id else None
    return judge(store, store.run(run_id), policy, rerun=rerun, can_rerun=can_rerun)


@task
def report(store: Store, check: Check) -> Check:
    check = with_page(store, check)
    store.add_check(check)
    if in_flow():
        from trainprint.tasks.artifacts import publish_check

        publish_check(store, check)
    return check
