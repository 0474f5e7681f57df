"""Writes the heartbeats of many workers in one statement, where Prefect takes a transaction for each."""

import asyncio
import json
import logging
import math
import random
import time
from datetime import UTC, datetime

import sqlalchemy as sa
from prefect.server.database import provide_database_interface
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainprint.flows.pools import NODE_POOL

_PATH = f"/api/work_pools/{NODE_POOL}/workers/connect"
_GATHERING_SECONDS = 3
_RENEWAL_SECONDS = 300
"""Prefect still sees a heartbeat of each worker this often, and so brings back one that was deleted."""


class Heartbeats:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._heard: set[str] = set()
        self._writers: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["type"], scope.get("path")) != ("websocket", _PATH):
            return await self._app(scope, receive, send)
        worker, is_admitted, heard = "", False, -math.inf
        # Workers that joined together must not all be renewed together.
        renewed = time.monotonic() - random.uniform(0, _RENEWAL_SECONDS)

        async def watch(message: Message) -> None:
            nonlocal is_admitted, heard
            # Prefect sends this once it has checked the password and recorded the worker.
            if not is_admitted and _frame(message)[0] == "worker.ready.v1":
                is_admitted, heard = True, time.monotonic()
            await send(message)

        async def sift() -> Message:
            nonlocal worker, heard, renewed
            while True:
                kind, name, interval = _frame(message := await receive())
                worker = name if kind == "worker.hello.v1" and not is_admitted else worker
                if kind != "worker.heartbeat.v1" or name != worker or not is_admitted:
                    return message
                silence, heard = time.monotonic() - heard, time.monotonic()
                # A worker that was silent may have been marked offline, and one that beats fast cannot wait.
                if silence > 2 * interval or interval < 2 * _GATHERING_SECONDS or heard > renewed + _RENEWAL_SECONDS:
                    renewed = heard
                    return message
                self._note(name)

        return await self._app(scope, sift, watch)

    def _note(self, worker: str) -> None:
        if not self._heard:
            self._writers.add(writer := asyncio.create_task(self._write_soon()))
            writer.add_done_callback(self._writers.discard)
        self._heard.add(worker)

    async def _write_soon(self) -> None:
        await asyncio.sleep(_GATHERING_SECONDS)
        workers, self._heard = self._heard, set()
        db = provide_database_interface()
        pool = sa.select(db.WorkPool.id).where(db.WorkPool.name == NODE_POOL).scalar_subquery()
        update = sa.update(db.Worker).where(db.Worker.work_pool_id == pool, db.Worker.name.in_(workers))
        try:
            async with db.session_context(begin_transaction=True, with_for_update=True) as session:
                await session.execute(update.values(last_heartbeat_time=datetime.now(UTC), status="ONLINE"))
        except Exception:
            logging.getLogger(__name__).exception("Cannot record the workers' heartbeats.")


def _frame(message: Message) -> tuple[str, str, float]:
    """Return a frame's type, its worker and that worker's interval. Whatever else it is, Prefect deals with it."""
    try:
        frame = json.loads(message["text"])
        payload = frame["payload"]
        return frame["type"], str(payload.get("worker_name")), float(payload.get("heartbeat_interval_seconds") or 0)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return "", "", 0
