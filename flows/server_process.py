"""Runs Prefect's server on an inherited socket. It stops when its standard input closes, so it is never orphaned."""

import fcntl
import gc
import os
import resource
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from trainprint.flows.server import is_loopback


def main(descriptor: int, store: str | None = None) -> None:
    home = Path(os.environ["PREFECT_HOME"])
    running: list[Any] = []
    threading.Thread(target=_stop_with_parent, args=(running,), daemon=True).start()
    gc.disable()
    # Servers that start together would race the database's migration. The file says which version last finished one.
    lock = (home / "migration.lock").open("a+")
    if _is_migrated(lock, home):
        os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
        lock.close()

    import uvicorn
    from prefect.server.api.server import create_app

    app = _with_pages_and_forms(_for_many_workers(create_app()), store) if store else create_app()
    server = uvicorn.Server(
        uvicorn.Config(_own_origin_only(app), log_level="warning", lifespan="on", timeout_graceful_shutdown=2)
    )
    gc.freeze()
    gc.enable()
    running.append(server)
    if not lock.closed:
        threading.Thread(target=_unlock_once_started, args=(server, lock, home), daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])
    os._exit(0 if server.started else 1)


def _with_pages_and_forms(app: Any, store: str) -> Any:
    from prefect.settings import PREFECT_SERVER_API_AUTH_STRING

    from trainprint.flows.submissions import checking_forms
    from trainprint.store.store import Store
    from trainprint.web.app import with_pages

    return with_pages(checking_forms(app), Store(store, updates_indexes=False), PREFECT_SERVER_API_AUTH_STRING.value())


def _for_many_workers(app: Any) -> Any:
    from prefect.settings import PREFECT_SERVER_API_AUTH_STRING

    from trainprint.flows.busy_database import exempt_websockets, with_retries
    from trainprint.flows.heartbeats import Heartbeats
    from trainprint.flows.idle_polls import IdlePolls

    # Each worker keeps a few sockets open, and a process often starts with room for only 1,024.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    exempt_websockets(app)
    return IdlePolls(Heartbeats(with_retries(app)), PREFECT_SERVER_API_AUTH_STRING.value())


def _own_origin_only(app: Any) -> Any:
    """Wrap the app to refuse foreign origins. CORS only hides the answers from them, and does not cover websockets."""
    has_auth = bool(os.environ.get("PREFECT_SERVER_API_AUTH_STRING"))

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        headers = {name: value.decode("latin-1") for name, value in scope.get("headers", ())}
        if scope["type"] == "lifespan" or _is_own(headers.get(b"host", ""), headers.get(b"origin"), has_auth):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403})
            await send({"type": "http.response.body", "body": b"This server allows no foreign origin.\n"})

    return guarded


def _is_own(host: str, origin: str | None, has_auth: bool) -> bool:
    try:
        # A page can point its own name at loopback, and is then of the same origin.
        is_allowed_host = has_auth or is_loopback(urlsplit(f"//{host}").hostname or "")
        return is_allowed_host and (origin is None or urlsplit(origin).netloc == host)
    except ValueError:
        return False


def _is_migrated(lock: IO[str], home: Path) -> bool:
    fcntl.flock(lock, fcntl.LOCK_EX)
    lock.seek(0)
    stamp = _migration_stamp(home)
    return stamp is not None and lock.read() == stamp


def _migration_stamp(home: Path) -> str | None:
    """Identify Prefect's version and the database file. Return None if there is no such file in this folder."""
    is_elsewhere = any(name.startswith("PREFECT_") and "DATABASE_CONNECTION_URL" in name for name in os.environ)
    if is_elsewhere or not (home / "prefect.db").exists():
        return None
    return f"{metadata.version('prefect')} {(home / 'prefect.db').stat().st_ino}"


def _unlock_once_started(server: Any, lock: IO[str], home: Path) -> None:
    while not server.started:
        time.sleep(0.02)
    with lock:
        lock.truncate(0)
        lock.write(_migration_stamp(home) or "")


def _stop_with_parent(running: list[Any]) -> None:
    while os.read(0, 1):
        pass
    if not running:
        os._exit(0)
    running[0].should_exit = True


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
