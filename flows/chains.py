"""The chains, each written once. orchestrator.py runs one as a Prefect flow, or as it stands."""

from trainprint.core.errors import UsageError
from trainprint.core.progress import announce
from trainprint.datasets.cache import PreparedData
from trainprint.launch.execution import Execution
from trainprint.store.records import Check, Run
from trainprint.store.store import Store
from trainprint.tasks.checking import check_against_baseline, report
from trainprint.tasks.soaking import soak
from trainprint.tasks.training import prepare_data, store_fingerprints, train
from trainprint.verdicts import suites
from trainprint.verdicts.case import Policy


def record_chain(execution: Execution, store: Store) -> Run:
    if execution.settings.duration:
        raise UsageError("duration soaks a device against its baseline, which only 'trainprint run' does")
    return store.run(_record(execution, store, prepare_data(execution.settings, store), "training"))


def run_chain(execution: Execution, store: Store) -> Check:
    settings = execution.settings
    data = prepare_data(settings, store)
    suites.get_ready(settings.expectations)
    run_id = _record(execution, store, data, "training")
    policy = Policy(settings.baseline, settings.check, settings.expectations)
    rerun_id = None
    while (check := check_against_baseline(store, run_id, rerun_id, policy, can_rerun=True)) is None:
        if settings.script:
            announce("running the script a second time, to see whether it repeats")
        with Execution(execution.settings, rerun_of=run_id) as again:
            rerun_id = _record(again, store, data, "training again")
    if settings.duration:
        check = soak(store, execution.settings, data, policy, check)
    return report(store, check)


def check_chain(store: Store, run_id: str, policy: Policy) -> Check:
    check = check_against_baseline(store, run_id, None, policy, can_rerun=False)
    assert check is not None
    return report(store, check)


def _record(execution: Execution, store: Store, data: PreparedData | None, label: str) -> str:
    train(execution, data, label)
    return store_fingerprints(execution, store)
