"""Answers the polls of workers that have nothing to do, from one look at the database for all of them.

Prefect's own answer takes three database sessions for each poll, so 80 idle workers would fill its one core. A poll
that may have a job still goes to Prefect, which alone hands jobs out. This can therefore delay a job, but not lose it.
"""

import asyncio
import base64
import hmac
import json
import logging
import math
import time
from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from prefect.server.database import provide_database_interface
from prefect.server.models.work_queues import record_work_queue_polls
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from trainprint.flows.busy_database import replaying
from trainprint.flows.pools import NODE_POOL

_PATH = f"/api/work_pools/{NODE_POOL}/get_scheduled_flow_runs"
_FRESH_SECONDS = 1
_RECORD_SECONDS = 15
"""Prefect takes a queue for abandoned when it has not been polled for a minute."""
_BUSY_SECONDS = 30
"""A worker that has a job takes no other. It is still offered one now and then, since that job may be a dead one."""
_record_polls: Any = record_work_queue_polls
"""mypy cannot follow its decorator."""
_NO_JOBS = Response(b"[]", media_type="application/json")


class IdlePolls:
    def __init__(self, app: ASGIApp, auth: str | None) -> None:
        self._app = app
        self._authorization = b"Basic " + base64.b64encode(auth.encode()) if auth else None
        self._lock = asyncio.Lock()
        self._looked = self._recorded = -math.inf
        self._queues: dict[str, UUID] | None = None
        """By their names. It is None while the database cannot be read."""
        self._unready: set[UUID] = set()
        self._first_jobs: dict[UUID, datetime] = {}
        self._busy: set[UUID] = set()
        self._offered: dict[UUID, float] = {}
        self._answered: set[UUID] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) != ("POST", _PATH) or not self._has_password(scope):
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        answer = _NO_JOBS if await self._is_idle(body) else self._app
        return await answer(scope, replaying(body, receive), send)

    def _has_password(self, scope: Scope) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        return self._authorization is None or hmac.compare_digest(given, self._authorization)

    async def _is_idle(self, body: bytes) -> bool:
        try:
            poll = json.loads(body)
            (name,), until = poll["work_queue_names"], datetime.fromisoformat(poll["scheduled_before"])
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        await self._refresh()
        if not isinstance(name, str) or until.tzinfo is None or self._queues is None:
            return False
        # A node has no queue until its first job.
        if (queue := self._queues.get(name)) is None:
            return True
        if queue in self._unready:
            return False
        if queue in self._first_jobs and self._first_jobs[queue] <= until:
            now = time.monotonic()
            if queue not in self._busy or now > self._offered.get(queue, -math.inf) + _BUSY_SECONDS:
                self._offered[queue] = now
                return False
        self._answered.add(queue)
        return True

    async def _refresh(self) -> None:
        async with self._lock:
            if time.monotonic() < self._looked + _FRESH_SECONDS:
                return
            try:
                await self._look()
                if time.monotonic() > self._recorded + _RECORD_SECONDS:
                    await self._record_polls()
            except Exception:
                logging.getLogger(__name__).exception(
                    "Cannot tell which workers are idle, so Prefect answers them all."
                )
                self._queues = None
            self._looked = time.monotonic()

    async def _look(self) -> None:
        db = provide_database_interface()
        queue, run = db.WorkQueue, db.FlowRun
        queues = sa.select(queue.name, queue.id).join(db.WorkPool, db.WorkPool.id == queue.work_pool_id)
        queues = queues.where(db.WorkPool.name == NODE_POOL)
        # A poll is also what marks a new queue or deployment as ready, so Prefect must see that one.
        unready: sa.Executable = sa.union(
            sa.select(queue.id).where(queue.status == "NOT_READY"),
            sa.select(db.Deployment.work_queue_id).where(db.Deployment.status == "NOT_READY"),
        )
        first_jobs = (
            sa.select(run.work_queue_id, sa.func.min(run.next_scheduled_start_time))
            .where(run.state_type == "SCHEDULED", run.next_scheduled_start_time.is_not(None))
            .group_by(run.work_queue_id)
        )
        busy = sa.select(run.work_queue_id).where(run.state_type.in_(["PENDING", "RUNNING"]))
        async with db.session_context() as session:
            self._queues = dict((await session.execute(queues)).tuples().all())
            self._unready = set(await session.scalars(unready))
            self._first_jobs = dict((await session.execute(first_jobs)).tuples().all())
            self._busy = set(await session.scalars(busy))

    async def _record_polls(self) -> None:
        async with provide_database_interface().session_context(begin_transaction=True) as session:
            await _record_polls(session=session, polled_work_queue_ids=list(self._answered), ready_work_queue_ids=[])
        self._answered, self._recorded = set(), time.monotonic()
