"""Serves the pages in front of another web application, behind the same password."""

import asyncio
import base64
import hmac
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trainprint.core.errors import StoreError, UsageError
from trainprint.report import addresses
from trainprint.report.charts import VERDICT_COLOURS
from trainprint.report.rendering import render
from trainprint.store.store import Store
from trainprint.web.site import Site

_HEADERS = {
    # A page that was kept could show a node as sound after it has failed.
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_THREADS = 4


def with_pages(app: ASGIApp, store: Store, auth: str | None) -> ASGIApp:
    """Return an application that answers under /trainprint, and leaves the rest to `app`. `auth` is USER:PASSWORD."""
    pages = _pages(store)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not f"{scope['path']}/".startswith(addresses.fleet()):
            chosen = app
        elif scope["path"] == addresses.ROOT:
            # Asked for the password here, a browser would go on to send it to every path of the server.
            chosen = RedirectResponse(addresses.fleet())
        elif auth and not _has_password(Headers(scope=scope), auth):
            challenge = {"WWW-Authenticate": 'Basic realm="trainprint", charset="UTF-8"'}
            chosen = PlainTextResponse("These pages need the server's user name and password.\n", 401, challenge)
        else:
            chosen = pages
        await chosen(scope, receive, send)

    return route


def _has_password(headers: Headers, auth: str) -> bool:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "basic" and hmac.compare_digest(given.encode(), base64.b64encode(auth.encode()))


def _pages(store: Store) -> Starlette:
    site = Site(store)
    # Threads of their own, so that a store that hangs never holds up the workers' requests.
    threads = ThreadPoolExecutor(_THREADS, "pages")
    threading.Thread(target=site.keep_warm, daemon=True).start()

    def endpoint(draw: Callable[[Mapping[str, str]], str]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            asked = {**request.query_params, **{name: value for name, value in request.path_params.items() if value}}
            return await asyncio.wrap_future(threads.submit(_response, draw, asked))

        return answer

    paths = {
        "": site.fleet,
        "nodes/{name:path}": site.node,
        "baselines": site.baselines,
        "runs/{id}": site.run,
        "verdicts/{id}": site.verdict,
        "{rest:path}": _no_such_page,
    }
    routes = [Route(f"{addresses.ROOT}/{path}", endpoint(draw)) for path, draw in paths.items()]
    return Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, compresslevel=3)])


def _no_such_page(_: Mapping[str, str]) -> str:
    raise UsageError("there is no such page.")


def _response(draw: Callable[[Mapping[str, str]], str], asked: Mapping[str, str]) -> Response:
    try:
        return HTMLResponse(draw(asked), headers=_HEADERS)
    except UsageError as error:
        return _error_page(404, "not found", "Nothing is at this address", str(error))
    except StoreError as error:
        return _error_page(503, "unknown", "The store cannot be read, so this is not a pass", str(error))
    except Exception as error:
        logging.getLogger(__name__).exception("a page failed")
        return _error_page(500, "unknown", "This page failed, so this is not a pass", f"{error!r}. See server.log.")


def _error_page(status: int, word: str, subject: str, reason: str) -> Response:
    words = {"word": word, "subject": subject, "reason": reason[:1].upper() + reason[1:]}
    page = render("page.html", served=True, colour=VERDICT_COLOURS["inconclusive"], advice="", time=None, **words)
    return HTMLResponse(page, status, _HEADERS)
