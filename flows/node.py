"""The flow that a node's worker runs for a fleet: one job, on one device or on each."""

import os
from contextlib import suppress
from typing import Any

from prefect import State, flow
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from trainprint.core.errors import StoreError, TrainprintError
from trainprint.core.settings import Settings
from trainprint.fleet.devices import on_each_device, record_if_device_unavailable
from trainprint.flows import pools
from trainprint.flows.chains import record_chain
from trainprint.flows.orchestrator import describe_outcome
from trainprint.launch.execution import Execution
from trainprint.store.records import Run
from trainprint.store.store import Store

RUNS_LABEL = "trainprint.runs"
"""The ids of the stored runs. A flow's result would stay on the node's own disk."""


@flow(name="trainprint-node", persist_result=False)
def record_on_node(settings: dict[str, Any], store: str, folder: str, rerun_of: str | None = None) -> State[Any]:
    """Trains and stores a run for `trainprint fleet run`, which judges it."""
    enter(folder)
    runs: list[Run] = []
    problems = []
    try:
        shared = Store(store)
        # The fleet has just written there. An unmounted path would take the run, and nobody would see it.
        if not shared.files.names(""):
            raise StoreError(f"cannot reach the store '{shared.location}': nothing is there on this node")
        shared.files.require_writable()
        for job in on_each_device(shared, Settings.model_validate(settings)):
            try:
                runs.append(record_if_device_unavailable(shared, job) or _record(job, shared, rerun_of))
            except TrainprintError as error:
                problems.append(str(error))
    except TrainprintError as error:
        problems.append(str(error))
    with pools.client() as api:
        api.update_flow_run_labels(flow_run.id, {RUNS_LABEL: " ".join(run.run for run in runs)})
    if problems:
        return Failed(message=problems[0])
    words = "; ".join(describe_outcome(run)[1] for run in runs)
    return Completed(message=words) if all(run.complete for run in runs) else Failed(name="Unfinished", message=words)


def enter(folder: str) -> None:
    """Where the command was given, so that `-- python train.py` means the same; else where the worker was started."""
    with suppress(OSError):
        os.chdir(folder)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"


def _record(settings: Settings, store: Store, rerun_of: str | None) -> Run:
    with Execution(settings, rerun_of=rerun_of) as execution:
        return record_chain(execution, store)
