"""Hands jobs to the nodes' queues, and waits for them until a deadline."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Cancelling

from trainprint.core.progress import progress_bar
from trainprint.flows.outcomes import UNFINISHED

_PAGE = 200
_ROLL_CALL_SECONDS = 15


@dataclass(frozen=True)
class Order:
    node: str
    name: str
    """The name of the workload."""
    title: str
    queue: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    order: Order
    labels: Mapping[str, Any]
    problem: str | None
    """Why the job failed, if the stored runs cannot tell that."""


def dispatch(
    api: SyncPrefectClient,
    deployment: UUID,
    orders: Sequence[Order],
    deadline: timedelta,
    roll_call: Callable[[], Mapping[str, bool]],
    on_replies: Callable[[Sequence[Reply]], None],
) -> list[Reply]:
    """Queue the orders and collect a reply to each. Prefect notices neither a deadline nor a dead worker; this does."""
    waiting: dict[UUID, Order] = {}
    seen: dict[UUID, FlowRun] = {}
    replies: list[Reply] = []
    given_up: list[UUID] = []

    def give_up(flow_run_id: UUID, why: str) -> None:
        given_up.append(flow_run_id)
        replies.append(Reply(waiting.pop(flow_run_id), {}, why))

    try:
        for order in orders:
            created = api.create_flow_run_from_deployment(
                deployment, parameters=order.parameters, name=order.title, work_queue_name=order.queue
            )
            waiting[created.id], seen[created.id] = order, created
        end = time.monotonic() + deadline.total_seconds()
        next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        with progress_bar("waiting for the nodes") as progress:
            while waiting and (left := end - time.monotonic()) > 0:
                progress(len(replies), len(orders))
                time.sleep(min(left, 0.5 + len(waiting) / _PAGE))
                earlier = len(replies)
                for flow_run in _read(api, list(waiting)):
                    seen[flow_run.id] = flow_run
                    if flow_run.state and flow_run.state.is_final():
                        replies.append(Reply(waiting.pop(flow_run.id), flow_run.labels, _problem(flow_run)))
                if len(replies) > earlier:
                    on_replies(replies[earlier:])
                if time.monotonic() > next_roll_call:
                    alive, next_roll_call = roll_call(), time.monotonic() + _ROLL_CALL_SECONDS
                    for flow_run_id in [key for key, order in waiting.items() if alive.get(order.node) is False]:
                        give_up(flow_run_id, "Its worker died before the job was done.")
        for flow_run_id in list(waiting):
            what = "did not finish" if seen[flow_run_id].start_time else "did not take"
            give_up(flow_run_id, f"Its worker {what} the job within fleet.deadline ({deadline.total_seconds():g} s).")
    finally:
        # Cancel what is left, or a node would start training whenever its worker came back.
        for flow_run in _read(api, [*given_up, *waiting]):
            if flow_run.state and not flow_run.state.is_final():
                stop = Cancelled if flow_run.state.is_scheduled() else Cancelling
                api.set_flow_run_state(flow_run.id, stop(message="The fleet run stopped waiting."), force=True)
    return replies


def _read(api: SyncPrefectClient, ids: list[UUID]) -> list[FlowRun]:
    pages = (FlowRunFilter(id=FlowRunFilterId(any_=ids[start : start + _PAGE])) for start in range(0, len(ids), _PAGE))
    return [flow_run for page in pages for flow_run in api.read_flow_runs(flow_run_filter=page)]


def _problem(flow_run: FlowRun) -> str | None:
    state = flow_run.state
    if state is None or state.is_completed() or state.name == UNFINISHED:
        return None
    return f"Its job {(state.name or 'failed').lower()}: {(state.message or 'no reason was given').rstrip('.')[:2000]}."
