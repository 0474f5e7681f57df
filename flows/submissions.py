"""Checks a schedule's form as it is submitted, so that a mistake is refused at once and makes no run."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from trainprint.core.errors import TrainprintError, UsageError
from trainprint.fleet.hostlist import expand
from trainprint.flows.busy_database import replaying

_SUBMIT = re.compile(r"(/api/deployments/[0-9a-f-]{36})/create_flow_run")
_ENTRYPOINTS = "trainprint.flows.scheduled."


def checking_forms(app: ASGIApp) -> ASGIApp:
    # One thread, since Hydra's state is global.
    thread = ThreadPoolExecutor(1, "forms")

    async def checking(scope: Scope, receive: Receive, send: Send) -> None:
        found = _SUBMIT.fullmatch(scope["path"]) if scope["type"] == "http" else None
        if not (found and (deployment := await _schedule_at(app, found[1], Request(scope)))):
            return await app(scope, receive, send)
        body = await Request(scope, receive).body()
        try:
            body = await asyncio.wrap_future(thread.submit(_checked, body, deployment))
        except UsageError as error:
            return await JSONResponse({"detail": f"Refused: {error}"}, 409)(scope, receive, send)
        headers = [pair for pair in scope["headers"] if pair[0] != b"content-length"]
        headers.append((b"content-length", b"%d" % len(body)))
        return await app({**scope, "headers": headers}, replaying(body, receive), send)

    return checking


async def _schedule_at(app: ASGIApp, path: str, request: Request) -> dict[str, Any] | None:
    """Read the deployment with the caller's own password. Return None if that is wrong, or this is no schedule."""
    headers = [(name, value) for name, value in request.headers.raw if name == b"authorization"]
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app, False), trust_env=False) as client:
        response = await client.get(f"http://127.0.0.1{path}", headers=headers)
    deployment: dict[str, Any] = response.json() if response.is_success else {}
    return deployment if (deployment.get("entrypoint") or "").startswith(_ENTRYPOINTS) else None


def _checked(body: bytes, deployment: dict[str, Any]) -> bytes:
    """Return the request, with a name for the run if it has none. What cannot be judged here is left to the worker."""
    from trainprint.flows.fleet import fleet_run_name
    from trainprint.flows.forms import JobForm
    from trainprint.flows.node import node_of_queue

    try:
        order = json.loads(body)
        parameters = deployment["parameters"] | (order.get("parameters") or {})
        job = JobForm.model_validate(parameters["job"])
        queue = order.get("work_queue_name") or deployment["work_queue_name"]
    except (ValueError, TypeError, KeyError, AttributeError):
        return body
    # Prefect fills in templates later, and the worker may see folders and variables that the server does not.
    is_unknown_here = job.config_dir and not (os.path.isabs(job.config_dir) and os.path.isdir(job.config_dir))
    if is_unknown_here or any(mark in json.dumps(parameters) for mark in ("__prefect_kind", "${")):
        return body
    node = None if "fleet" in parameters else node_of_queue(queue, parameters.get("node"))
    jobs = job.jobs_on(node)
    if not order.get("name"):
        with suppress(TrainprintError):
            nodes = parameters.get("nodes") or ""
            order["name"] = fleet_run_name(jobs, [node] if node else expand(nodes) if nodes[:1].isalnum() else [])
    return json.dumps(order).encode()
