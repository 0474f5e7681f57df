"""The flows that schedules run: one for a machine, and one for a fleet."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from prefect import State, flow
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Failed

from trainprint.core.errors import TrainprintError
from trainprint.core.node_names import require_node_name
from trainprint.core.verdict import worst
from trainprint.fleet.hostlist import read_nodes
from trainprint.fleet.options import FleetSettings, require_fit_for_a_fleet
from trainprint.flows import pools
from trainprint.flows.driver import Driver
from trainprint.flows.fleet import fleet_chain, fleet_run_name, state_of
from trainprint.flows.forms import JobForm
from trainprint.flows.in_process import final_state
from trainprint.flows.node import enter
from trainprint.store.store import Store
from trainprint.tasks.events import emit_finished, emit_verdict
from trainprint.verdicts.policy import Policy


@flow(name="trainprint-machine", persist_result=False)
def check_machine(job: JobForm, node: str) -> State[Any]:
    """Trains on one machine, and compares the run with its baseline.

    Args:
        job: What to train.
        node: The name under which the runs are stored. The work queue decides where they are made.
    """

    def chain() -> State[Any]:
        store, jobs = (
            Store(job.store),
            [(swept, each.model_copy(update={"node": require_node_name(node)})) for swept, each in job.jobs()],
        )
        _rename(fleet_run_name(jobs, [node]))
        with Driver(store) as driver:
            results = list(driver.run_jobs(jobs, judge=True, spare_busy_devices=True))
        for result in results:
            if result.error:
                emit_verdict({"verdict": result.verdict, "exit_code": 3, "reason": f"{node}: {result.error}"})
        return final_state(worst(results).exit_code, worst(results).message)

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
        jobs, names = job.jobs(), read_nodes(nodes) if nodes else []
        require_fit_for_a_fleet(jobs, job.overrides)
        _rename(fleet_run_name(jobs, names))
        policy = Policy.of_fleet(jobs[0][1], job.overrides)
        return state_of(fleet_chain(Store(job.store), jobs, policy, names, fleet))

    return _as_scheduled(job, chain)


def _as_scheduled(job: JobForm, chain: Callable[[], State[Any]]) -> State[Any]:
    if _is_overtaken():
        return Cancelled(message="Skipped: a later run of this schedule is due already.")
    enter(job.folder)
    try:
        state = chain()
    except TrainprintError as error:
        emit_verdict({"verdict": "inconclusive", "exit_code": error.exit_code, "reason": str(error)})
        state = Failed(message=f"inconclusive: {error}")
    emit_finished()
    return state


def _is_overtaken() -> bool:
    """Say whether a later run of this schedule is already due. A worker that was away needs to make only one."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.auto_scheduled):
        return False
    due = {
        "deployment_id": {"any_": [deployment.id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"after_": context.flow_run.expected_start_time, "before_": datetime.now(UTC)},
    }
    # A run that started on time is never skipped, however short the interval.
    is_late = (datetime.now(UTC) - flow_run.scheduled_start_time).total_seconds() > 120
    with pools.client() as api:
        return is_late and bool(api.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(due), limit=1))


def _rename(name: str) -> None:
    with pools.client() as api:
        api.update_flow_run(flow_run.id, name=name)
