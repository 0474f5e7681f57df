"""Finds the fleet's server. Nothing here imports Prefect, which reads its settings once, on import."""

import os
from urllib.parse import urlsplit

from trainprint.core.errors import EvidenceError, UsageError
from trainprint.flows.server import AUTH, LOOPBACK, prepare_prefect

DEFAULT_PORT = 4200


def connect(url: str | None) -> str:
    """Point this process and its children at the server, and return the address of its UI."""
    import httpx

    given = url or os.environ.get("PREFECT_API_URL") or f"127.0.0.1:{DEFAULT_PORT}"
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        port = "" if parts.port or "://" in given else f":{DEFAULT_PORT}"
    except ValueError as error:
        raise UsageError("the server's address is not HOST, HOST:PORT or an http(s) URL") from error
    if "@" in parts.netloc:
        raise UsageError(f"the server's address must not hold a password. Set {AUTH}=USER:PASSWORD.")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError("the server's address is not HOST, HOST:PORT or an http(s) URL")
    base = f"{parts.scheme}://{parts.netloc}{port}{parts.path.rstrip('/').removesuffix('/api')}"
    if parts.hostname in LOOPBACK:
        # A proxy in the environment would carry even a loopback request outward.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (direct, parts.hostname)))
    user, _, password = os.environ.get(AUTH, "").partition(":")
    try:
        response = httpx.get(f"{base}/api/admin/version", auth=(user, password) if user else None, timeout=60)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise EvidenceError(
            f"no server answers at {base} ({error or type(error).__name__}). Start 'trainprint server', or name "
            "yours with --server or PREFECT_API_URL."
        ) from error
    if response.status_code == 401:
        raise UsageError(f"the server at {base} wants its auth string: set {AUTH}=USER:PASSWORD")
    if response.status_code != 200:
        raise EvidenceError(f"{base} is not a Prefect server: it answers with status {response.status_code}")
    prepare_prefect()
    os.environ["PREFECT_API_URL"] = f"{base}/api"
    return base
