"""Keeps a server that has a busy SQLite database answering.

SQLite fails a transaction at once if another has written since it first read, and Prefect then answers 503. Its Python
client asks again, but its UI does not, so Submit would make no run.
"""

import asyncio
import random
import time
from contextlib import nullcontext, suppress
from typing import Any, cast

from prefect.server.api.server import RequestLimitMiddleware
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PATIENCE_SECONDS = 30
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_MAX_BODY_BYTES = 1 << 20


def exempt_websockets(app: Starlette) -> None:
    """Keep websockets out of Prefect's limit of 100 requests at once on SQLite.

    Each worker and each job keeps a few open, so a few dozen of them would stop the whole server.
    """
    for place, middleware in enumerate(app.user_middleware):
        if cast(object, middleware.cls) is RequestLimitMiddleware:
            app.user_middleware[place] = Middleware(_limit_on_http, *middleware.args, **middleware.kwargs)


def _limit_on_http(app: ASGIApp, *args: Any, **kwargs: Any) -> ASGIApp:
    limited = RequestLimitMiddleware(app, *args, **kwargs)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        await (limited if scope["type"] == "http" else app)(scope, receive, send)

    return choose


def with_retries(app: ASGIApp) -> ASGIApp:
    """Repeat a request that gets 503, for up to half a minute."""
    # Repeats take turns, or a crowd of them would keep failing one another.
    turn = asyncio.Lock()

    async def retrying(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _is_repeatable(scope):
            return await app(scope, receive, send)
        with suppress(ClientDisconnect):
            body = await Request(scope, receive).body()
            deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.0
            while time.monotonic() < deadline:
                async with turn if pause else nullcontext():
                    if await _unless_refused(app, dict(scope), replaying(body, receive), send):
                        return None
                pause = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(random.uniform(0, pause))
            await app(scope, replaying(body, receive), send)
        return None

    return retrying


def replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives a body again which has been read already."""
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return messages.pop() if messages else await receive()

    return replay


def _is_repeatable(scope: Scope) -> bool:
    """Only a small body is kept, since nobody has checked the password yet. /api/ready says 503 by design."""
    headers = dict(scope["headers"])
    is_small = b"transfer-encoding" not in headers and int(headers.get(b"content-length", 0)) <= _MAX_BODY_BYTES
    return is_small and scope["path"].startswith("/api/") and scope["path"] != "/api/ready"


async def _unless_refused(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    """Pass the app's answer on and return True, or drop a 503 and return False."""
    is_refused = False

    async def pass_on(message: Message) -> None:
        nonlocal is_refused
        is_refused = is_refused or message.get("status") == 503
        if not is_refused:
            await send(message)

    try:
        await app(scope, receive, pass_on)
    except Exception:
        # Starlette raises the database's error again once it has answered.
        if not is_refused:
            raise
    return not is_refused
