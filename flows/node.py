"""The flow that a node's worker runs for a fleet: one job, on one device or on each."""

import os
from contextlib import suppress
from typing import Any

from prefect import State, flow
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from trainprint.core.errors import StoreError, TrainprintError
from trainprint.core.settings import Settings
from trainprint.core.verdict import worst
from trainprint.flows import pools
from trainprint.flows.driver import Driver, Jobs
from trainprint.store.store import Store

RUNS_LABEL = "trainprint.runs"
"""The ids of the stored runs. A flow's result would stay on the node's own disk."""


@flow(name="trainprint-node", persist_result=False)
def record_on_node(settings: dict[str, Any], store: str, folder: str, rerun_of: str | None = None) -> State[Any]:
    """Trains and stores a run for `trainprint fleet run`, which judges it."""
    enter(folder)
    try:
        shared = Store(store)
        # The fleet has just written there. An unmounted path would take the run, and nobody would see it.
        if not shared.files.names(""):
            raise StoreError(f"cannot reach the store '{shared.location}': nothing is there on this node")
        with Driver(shared) as driver:
            jobs: Jobs = [([], Settings.model_validate(settings))]
            results = list(driver.run_jobs(jobs, judge=False, spare_busy_devices=True, rerun_of=rerun_of))
    except TrainprintError as error:
        return Failed(message=str(error))
    with pools.client() as api:
        api.update_flow_run_labels(flow_run.id, {RUNS_LABEL: " ".join(each.run.run for each in results if each.run)})
    if problem := next((each.error for each in results if each.run is None), None):
        return Failed(message=str(problem))
    words = "; ".join(each.message for each in results)
    return Failed(name="Unfinished", message=words) if worst(results).exit_code else Completed(message=words)


def enter(folder: str) -> None:
    """Change to the folder where the command was given, if this node has it, so that relative paths mean the same."""
    with suppress(OSError):
        os.chdir(folder)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
