"""The sequences of tasks behind `record`, `run` and `check`. driver.py runs them with or without Prefect."""

from contextlib import suppress
from dataclasses import replace

from trainprint.core.errors import DamagedFileError, StoreError, TrainprintError, UsageError
from trainprint.core.progress import announce
from trainprint.core.settings import Expectations
from trainprint.core.verdict import Verdict
from trainprint.datasets.cache import PreparedData
from trainprint.diffing.drift import diff_if_first_to_drift
from trainprint.launch.execution import Execution
from trainprint.store.records import Check, Run
from trainprint.store.store import Store
from trainprint.tasks.checking import check_against_baseline, report
from trainprint.tasks.diffing import calibrate, diff_against_baseline
from trainprint.tasks.soaking import soak
from trainprint.tasks.task import in_flow
from trainprint.tasks.training import prepare_data, store_fingerprints, train
from trainprint.verdicts import suites
from trainprint.verdicts.policy import Policy


def record_chain(execution: Execution, store: Store) -> Run:
    if execution.settings.duration:
        raise UsageError("duration soaks a device against its baseline, which only 'trainprint run' does")
    run = store.run(_record(execution, store, prepare_data(execution.settings, store), "training"))
    _calibrate_if_asked(execution, store, run.run)
    if execution.multi_node_job is None:
        # The run is recorded, whatever has become of its baseline. The fleet's judgement reports that.
        with suppress(DamagedFileError):
            diff_if_first_to_drift(store, run)
    if in_flow():
        from trainprint.tasks.artifacts import publish_findings

        publish_findings(run.reported_findings)
    return run


def run_chain(execution: Execution, store: Store) -> Check:
    settings, policy = execution.settings, Policy.of(execution.settings)
    data = prepare_data(settings, store)
    # The probe has no standard expectations, and the library takes seconds to load.
    if not settings.is_probe or settings.expectations != Expectations():
        suites.get_ready(settings.expectations)
    with store.holding_new_runs():
        check = _train_until_judged(execution, store, data, policy)
        if settings.duration:
            check = soak(store, execution, data, policy, check)
        return report(store, check)


def check_chain(store: Store, run: Run, policy: Policy) -> Check:
    run_ids = [each.run for each in (run, *store.reruns_of(run))]
    check = check_against_baseline(store, run_ids, policy, can_rerun=False)
    assert check is not None
    return report(store, check)


def _train_until_judged(execution: Execution, store: Store, data: PreparedData | None, policy: Policy) -> Check:
    run_ids = [_record(execution, store, data, "probing" if execution.settings.is_probe else "training")]
    while (check := check_against_baseline(store, run_ids, policy, can_rerun=True)) is None:
        if len(run_ids) > 1:
            announce("the two runs disagree, so a third will break the tie")
        elif execution.settings.script:
            announce("running the script a second time, to see whether it repeats")
        try:
            nonfinite = store.run(run_ids[0]).first_nonfinite
            with execution.rerun(run_ids[0], nonfinite_step=nonfinite.step if nonfinite else None) as again:
                run_ids.append(_record(again, store, data, "training again"))
        except StoreError as error:
            # Wrong bits need no rerun to be told. Every other verdict does, and so does a new baseline.
            no_baseline = replace(policy, baseline=policy.baseline.model_copy(update={"missing": "fail"}))
            check = check_against_baseline(store, run_ids, no_baseline, can_rerun=False)
            if check is None or check.verdict is not Verdict.CORRUPT:
                raise
            return replace(check, notes=[*check.notes, f"The rerun could not be stored: {error}"])
    _calibrate_if_asked(execution, store, run_ids[0])
    if check.diff and check.diff.result == "inconclusive" and check.baseline and execution.multi_node_job is None:
        diff_against_baseline(store, check.baseline, run_ids[0])
        return check_against_baseline(store, run_ids, policy, can_rerun=False) or check
    return check


def _calibrate_if_asked(execution: Execution, store: Store, run_id: str) -> None:
    if execution.settings.calibrate and store.run(run_id).complete:
        calibrate(store, run_id)


def _record(execution: Execution, store: Store, data: PreparedData | None, label: str) -> str:
    try:
        train(execution, data, label)
        return store_fingerprints(execution, store)
    except BaseException as error:
        if not isinstance(error, Exception) and execution.has_unstored_steps:
            _store_interrupted(execution, store)
        raise


def _store_interrupted(execution: Execution, store: Store) -> None:
    """Store the steps so far. This is no Prefect task, since the flow is ending and its server may be gone."""
    try:
        run = execution.store(store)
    except TrainprintError as error:
        announce(str(error))
    else:
        announce(f"stored run {run.run}, which is {run.status} after step {run.last_step}")
