"""The flow that a node's worker runs for a fleet: one job, on one device or on each."""

import os
from contextlib import suppress
from typing import Any

from prefect import State, flow
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.states import Failed

from trainprint.core.errors import StoreError, TrainprintError, UsageError
from trainprint.core.node_names import local_node_name, require_node_name
from trainprint.core.settings import Settings
from trainprint.core.text import quote
from trainprint.core.validation import validated
from trainprint.core.verdict import worst
from trainprint.flows import pools
from trainprint.flows.driver import Driver, Jobs
from trainprint.flows.outcomes import log_error, state_of_recording
from trainprint.store.store import Store
from trainprint.tasks.logs import spare_the_traceback

RUNS_LABEL = "trainprint.runs"
"""The ids of the stored runs. A flow's result would stay on the node's own disk."""


@flow(name="trainprint-node", persist_result=False)
def record_on_node(settings: dict[str, Any], store: str, folder: str, rerun_of: str | None = None) -> State[Any]:
    """Trains and stores a run for `trainprint fleet run`, which judges it."""
    enter(folder)
    try:
        state = _record(settings, Store(store), rerun_of)
    except TrainprintError as error:
        log_error(error)
        state = Failed(message=str(error))
    spare_the_traceback()
    return state


def _record(settings: dict[str, Any], store: Store, rerun_of: str | None) -> State[Any]:
    # The fleet has just written there. An unmounted path would take the run, and nobody would see it.
    if not store.files.names(""):
        raise StoreError(f"cannot reach the store '{store.location}': nothing is there on this node")
    jobs: Jobs = [([], validated(Settings, "", settings | {"node": own_node(settings.get("node"))}))]
    with Driver(store) as driver:
        results = list(driver.run_jobs(jobs, judge=False, spare_busy_devices=True, rerun_of=rerun_of))
    with pools.client() as api:
        api.update_flow_run_labels(flow_run.id, {RUNS_LABEL: " ".join(each.run.run for each in results if each.run)})
    if problem := next((each.error for each in results if each.run is None), None):
        raise problem
    return state_of_recording(worst(results).exit_code, "; ".join(each.message for each in results))


def own_node(named: str | None) -> str:
    """Return the name of the node that runs this flow, and refuse any other."""
    context = FlowRunContext.get()
    return node_of_queue(context.flow_run.work_queue_name if context and context.flow_run else None, named)


def node_of_queue(queue: str | None, named: str | None) -> str:
    """A run that was filed under another name would condemn, or pass, a machine that it never ran on."""
    named, prefix = str(named or "").strip(), pools.queue_of("")
    if not (queue and queue.startswith(prefix)):
        return require_node_name(named or local_node_name())
    if named not in ("", node := queue.removeprefix(prefix)):
        raise UsageError(
            f"this job runs on '{node}', so it cannot be stored as a run of {quote(named)}. To run it on another "
            f"node, empty the field Node, and choose the work queue {prefix}NAME."
        )
    return node


def enter(folder: str) -> None:
    """Change to the folder where the command was given, if this node has it, so that relative paths mean the same."""
    with suppress(OSError):
        os.chdir(folder)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
