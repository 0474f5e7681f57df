"""The flows that schedules run: one for a machine, and one for a fleet."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from prefect import State, flow
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled

from trainprint.core.errors import TrainprintError, UsageError
from trainprint.core.verdict import worst
from trainprint.fleet.hostlist import read_nodes
from trainprint.fleet.options import FleetSettings
from trainprint.flows import pools
from trainprint.flows.driver import Driver
from trainprint.flows.fleet import fleet_chain, fleet_run_name, state_of
from trainprint.flows.forms import JobForm, applied_store
from trainprint.flows.node import enter, own_node
from trainprint.flows.outcomes import REFUSED, log_error, state_of_error, state_of_job
from trainprint.store.store import Store
from trainprint.tasks.events import emit_finished, emit_verdict
from trainprint.tasks.logs import spare_the_traceback
from trainprint.verdicts.policy import Policy


@flow(name="trainprint-machine", persist_result=False)
def check_machine(job: JobForm, node: str = "") -> State[Any]:
    """Trains on one machine, and compares the run with its baseline.

    Args:
        job: What to train.
        node: The worker that runs the job. This field cannot choose another: the work queue does.
    """

    def chain() -> State[Any]:
        name = own_node(node)
        jobs, store = job.jobs_on(name), _store_of(job)
        _name_if_scheduled(fleet_run_name(jobs, [name]))
        with Driver(store) as driver:
            results = list(driver.run_jobs(jobs, judge=True, spare_busy_devices=True))
        for error in (result.error for result in results if result.error):
            _report_error(error, f"{name}: {error}")
        return state_of_job(worst(results))

    return _as_scheduled(job, chain)


@flow(name="trainprint-fleet", persist_result=False)
def check_fleet(job: JobForm, fleet: FleetSettings, nodes: str = "") -> State[Any]:
    """Trains on every node, runs the suspects again, and names the nodes to drain.

    Args:
        job: What to train.
        fleet: How long to wait, and how old a run may be.
        nodes: Such as gpu[01-64], or @FILE. If empty, every node that has joined.
    """

    def chain() -> State[Any]:
        jobs, names = job.jobs_on(None), read_nodes(nodes.strip()) if nodes.strip() else []
        _name_if_scheduled(fleet_run_name(jobs, names))
        policy = Policy.of_fleet(jobs[0][1], [override.strip() for override in job.overrides])
        return state_of(fleet_chain(_store_of(job), jobs, policy, names, fleet))

    return _as_scheduled(job, chain)


def _as_scheduled(job: JobForm, chain: Callable[[], State[Any]]) -> State[Any]:
    if _is_overtaken():
        state: State[Any] = Cancelled(message="Skipped: a later run of this schedule is due already.")
    else:
        enter(job.folder)
        try:
            state = chain()
        except TrainprintError as error:
            _report_error(error, str(error))
            state = state_of_error(error)
        if state.name != REFUSED or _is_scheduled():
            emit_finished()
    spare_the_traceback()
    return state


def _report_error(error: TrainprintError, reason: str) -> None:
    """Whoever made a mistake in the form is watching. Nobody watches a schedule, so its errors all raise the alert."""
    log_error(error)
    if _is_scheduled() or not isinstance(error, UsageError):
        emit_verdict({"verdict": "inconclusive", "exit_code": error.exit_code, "reason": reason})


def _store_of(job: JobForm) -> Store:
    """Only the schedule's own store may be new. In a mistyped one, any run would pass as the first."""
    store = Store(job.store.strip())
    if deployment.id and not store.files.names(""):
        with pools.client() as api:
            applied = api.read_deployment(deployment.id)
        own = applied_store(applied.parameter_openapi_schema) or applied.parameters.get("job", {}).get("store")
        if job.store.strip() != own:
            raise UsageError(f"there is no store at '{store.location}'. This schedule's own is '{own}'.")
    return store


def _is_scheduled() -> bool:
    """Say whether the timetable started this run, and not a person or a program."""
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.auto_scheduled)


def _is_overtaken() -> bool:
    """Say whether a later run of this schedule is already due. A worker that was away needs to make only one."""
    if not _is_scheduled():
        return False
    due = {
        "deployment_id": {"any_": [deployment.id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"after_": flow_run.scheduled_start_time, "before_": datetime.now(UTC)},
    }
    # A run that started on time is never skipped, however short the interval.
    is_late = (datetime.now(UTC) - flow_run.scheduled_start_time).total_seconds() > 120
    with pools.client() as api:
        return is_late and bool(api.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(due), limit=1))


def _name_if_scheduled(name: str) -> None:
    """Any other run keeps the name that it was given."""
    if _is_scheduled():
        with pools.client() as api:
            api.update_flow_run(flow_run.id, name=name)
