"""Work pools, queues, deployments and workers. Each node has a queue of its own name, and one worker on it."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter, WorkQueueFilter
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.settings import PREFECT_WORKER_QUERY_SECONDS, temporary_settings
from prefect.states import Crashed, Scheduled

from trainprint.core.errors import EvidenceError
from trainprint.flows.job_process import outlast_restarts

NODE_POOL = "trainprint-nodes"
CONTROL_POOL = "trainprint-server"
"""The pool for scheduled fleet runs. Its only worker runs inside `trainprint server`."""
PAGE = 200
"""The largest number of items that the server returns at once."""
_POLL_SECONDS = 3
# Each worker has its own Python. A command given outright also skips Prefect's search for code to fetch.
# A worker of the first release names no module.
_JOB = {
    "command": """sh -c 'exec "$TRAINPRINT_PYTHON" -P -m "${TRAINPRINT_JOB_MODULE:-prefect.engine}"'""",
    "working_dir": ".",
}


def client() -> SyncPrefectClient:
    return get_client(sync_client=True)


def queue_of(node: str) -> str:
    return f"node-{node}"


def ensure_pool(api: SyncPrefectClient, pool: str) -> None:
    try:
        api.read_work_pool(pool)
    except ObjectNotFound:
        from prefect.workers.process import ProcessWorker

        # With no template, the server would fetch one from the internet.
        template = ProcessWorker.get_default_base_job_template()
        with suppress(ObjectAlreadyExists):
            api.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))


def deploy(api: SyncPrefectClient, flow: Flow[..., Any], name: str, pool: str, **details: Any) -> UUID:
    """Create the deployment, or bring it up to date."""
    ensure_pool(api, pool)
    details.setdefault("parameter_openapi_schema", flow.parameters.model_dump_for_openapi())
    return api.create_deployment(
        api.create_flow(flow),
        name,
        work_pool_name=pool,
        entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
        job_variables=_JOB,
        **details,
    )


def workers(api: SyncPrefectClient) -> dict[str, bool]:
    """Return each node that ever joined, and whether its worker is alive."""
    alive: dict[str, bool] = {}
    with suppress(ObjectNotFound):
        # The server lists them by their last heartbeat, so a worker may move between two pages. Two passes find it.
        for _ in range(2):
            offset = 0
            while page := api.read_workers_for_work_pool(NODE_POOL, offset=offset, limit=PAGE):
                alive |= {worker.name: worker.status.value == "ONLINE" for worker in page}
                offset += len(page)
            if offset <= PAGE:
                break
    return alive


def work(node: str | None, started: Callable[[], None], has_ended: Callable[[], bool] = lambda: False) -> None:
    """Run a worker for the node, or for the server if `node` is None, until a signal comes or `has_ended` is true."""
    with client() as api:
        ensure_pool(api, NODE_POOL if node else CONTROL_POOL)
        if node:
            _ensure_queue(api, node)
        _close_abandoned_runs(api, node)
    outlast_restarts()
    os.environ |= {"TRAINPRINT_PYTHON": sys.executable, "TRAINPRINT_JOB_MODULE": "trainprint.flows.job_process"}
    seconds = float(os.environ.get("PREFECT_WORKER_QUERY_SECONDS") or _POLL_SECONDS)
    with temporary_settings({PREFECT_WORKER_QUERY_SECONDS: seconds}):
        asyncio.run(_work(node, started, has_ended))


def _ensure_queue(api: SyncPrefectClient, node: str) -> None:
    """A worker whose queue is missing at its start falls back on heartbeats that cost the server far more."""
    try:
        api.read_work_queue_by_name(queue_of(node), NODE_POOL)
    except ObjectNotFound:
        with suppress(ObjectAlreadyExists):
            api.create_work_queue(queue_of(node), work_pool_name=NODE_POOL)


def _close_abandoned_runs(api: SyncPrefectClient, node: str | None) -> None:
    """Deal with the runs that the queue's last worker left unfinished. They would stay as they are for ever."""
    for run in api.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate(
            {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
        ),
        work_pool_filter=WorkPoolFilter.model_validate({"name": {"any_": [NODE_POOL if node else CONTROL_POOL]}}),
        work_queue_filter=WorkQueueFilter.model_validate({"name": {"any_": [queue_of(node)]}}) if node else None,
    ):
        if run.state and run.state.is_pending() and run.start_time is None:
            api.set_flow_run_state(run.id, Scheduled(message="Its worker stopped before it began."), force=True)
        else:
            api.set_flow_run_state(run.id, Crashed(message="Its worker stopped before it was done."), force=True)


async def _work(node: str | None, started: Callable[[], None], has_ended: Callable[[], bool]) -> None:
    from prefect.workers.process import ProcessWorker

    worker = ProcessWorker(
        work_pool_name=NODE_POOL if node else CONTROL_POOL,
        work_queues=[queue_of(node)] if node else None,
        name=node or "server",
        # Two trainings at once would disturb each other's timing.
        limit=1 if node else None,
        prefetch_seconds=1,
        create_pool_if_not_found=False,
    )

    def print_once(message: str) -> None:
        if message.endswith("started!"):
            started()

    serving = asyncio.create_task(worker.start(printer=print_once))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    while not serving.done():
        await asyncio.wait([serving], timeout=1)
        if has_ended():
            serving.cancel()
            await asyncio.wait([serving])
            raise EvidenceError("Prefect's server has stopped. See server.log in its folder.")
    if not serving.cancelled() and (error := serving.exception()):
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise EvidenceError(f"the worker stopped: {error}") from error
