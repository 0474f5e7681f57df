"""Runs Prefect's server as a child process, and sets the variables that keep Prefect quiet and offline."""

import ipaddress
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from trainprint.core.errors import EvidenceError, UsageError
from trainprint.core.offline import switch_off_telemetry

AUTH = "PREFECT_API_AUTH_STRING"
UI_URL = "PREFECT_UI_URL"
LOOPBACK = ("127.0.0.1", "localhost", "::1")
_START_SECONDS = 180
_STOP_SECONDS = 10
_EMBEDDED = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    # Task states reach the database in batches, and this server is about to stop.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "1",
}


def prepare_prefect() -> Path:
    """Set Prefect's variables, and return the folder that holds its history. Call this before importing Prefect."""
    switch_off_telemetry()
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    # Each host gets its own: home folders are often on NFS, where two hosts must not share an SQLite file.
    home = Path(os.environ.get("PREFECT_HOME") or state / "trainprint" / f"prefect-{socket.gethostname()}").expanduser()
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise EvidenceError(
            f"cannot create Prefect's folder {home}: {error.strerror}. Set PREFECT_HOME, or orchestrator=none."
        ) from error
    os.environ["PREFECT_HOME"] = str(home)
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    # A run's log then opens on its verdict, and not on a line for each task. A task's error is logged by its flow.
    os.environ.setdefault("PREFECT_LOGGING_LOGGERS_PREFECT_FLOW_RUNS_LEVEL", "WARNING")
    os.environ.setdefault("PREFECT_LOGGING_LOGGERS_PREFECT_TASK_RUNS_LEVEL", "CRITICAL")
    os.environ["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "false"
    return home


class Server:
    """Prefect's server, as a context manager. Entering does not wait, so the caller can work while it starts."""

    def __init__(self, listener: socket.socket, variables: Mapping[str, str], store: str | None = None) -> None:
        """With a `store`, it also serves that store's pages."""
        self._listener, self._variables, self._store = listener, variables, store
        self.host, self.port = listener.getsockname()[:2]
        self.auth = variables.get("PREFECT_SERVER_API_AUTH_STRING")

    @classmethod
    def embedded(cls) -> Self:
        """Make a server for one command, on a free loopback port, with a password that only this process knows."""
        auth = f"trainprint:{secrets.token_hex(16)}"
        return cls(socket.create_server(("127.0.0.1", 0)), _EMBEDDED | {"PREFECT_SERVER_API_AUTH_STRING": auth})

    @classmethod
    def for_a_fleet(cls, host: str, port: int, database: str | None, store: str) -> Self:
        """Make a server with the UI, scheduler and automations. Whoever reaches it can run commands on all workers."""
        auth = os.environ.get("PREFECT_SERVER_API_AUTH_STRING") or os.environ.get(AUTH)
        if auth and not all(auth.partition(":")):
            raise UsageError(f"{AUTH} must be USER:PASSWORD")
        if not auth and not is_loopback(host):
            raise UsageError(
                f"whoever reaches the server can run commands on every worker, so --host {host} needs an auth string. "
                f"Set {AUTH}=USER:PASSWORD here and on the nodes."
            )
        # Relative, so that the UI works under any name of the host, and through a tunnel.
        variables = {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_UI_ENABLED": "true"}
        if auth:
            variables["PREFECT_SERVER_API_AUTH_STRING"] = os.environ[AUTH] = auth
        if database:
            scheme, _, rest = database.partition("://")
            if scheme not in ("postgres", "postgresql", "postgresql+asyncpg"):
                raise UsageError("--database takes a URL such as postgresql://USER@HOST/DATABASE")
            variables["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"postgresql+asyncpg://{rest}"
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return cls(socket.create_server((host, port), family=family, backlog=2048), variables, store)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from error

    @property
    def api_url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}/api" if ":" in host else f"http://{host}:{self.port}/api"

    @property
    def public_url(self) -> str:
        """The address that links in logs and alerts begin with."""
        is_on_every_address = self.host in ("0.0.0.0", "::")
        own = f"http://{socket.gethostname()}:{self.port}" if is_on_every_address else self.api_url.removesuffix("/api")
        return os.environ.get(UI_URL, "").rstrip("/") or own

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def __enter__(self) -> Self:
        home = prepare_prefect()
        self._log = home / "server.log"
        variables = {
            **os.environ,
            "PREFECT__SERVER_FINAL": "1",
            "PREFECT_API_URL": self.api_url,
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.api_url.removesuffix("/api"),
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
            **self._variables,
        }
        descriptor = self._listener.fileno()
        arguments = [str(descriptor), self._store] if self._store else [str(descriptor)]
        with self._listener, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trainprint.flows.server_process", *arguments],
                env=variables,
                pass_fds=[descriptor],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def wait_until_ready(self) -> None:
        """Wait for the server to answer. Its socket listens already, so one request blocks until it starts or dies."""
        if problem := health_problem(self.api_url, _START_SECONDS):
            way_out = ", or set orchestrator=none" if "PREFECT__SERVER_EPHEMERAL" in self._variables else ""
            raise EvidenceError(f"Prefect's server did not start ({problem}). See {self._log}{way_out}.")

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def health_problem(api_url: str, seconds: float) -> str | None:
    import httpx

    try:
        is_local = httpx.URL(api_url).host in LOOPBACK
        # A proxy in the environment would carry even a loopback request outward.
        response = httpx.get(f"{api_url.rstrip('/')}/health", timeout=seconds, trust_env=not is_local)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return str(error) or type(error).__name__
    return None if response.status_code in (200, 401, 403) else f"status {response.status_code}"
