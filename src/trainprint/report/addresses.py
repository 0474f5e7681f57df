"""The addresses of the server's pages, from the server's root."""

import re
from urllib.parse import urlencode

from trainprint.store.records import Check

ROOT = "/trainprint"
# A browser would rewrite a path that holds a slash or is only dots, so other names go into the query.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def fleet(**query: str | int | None) -> str:
    return _address("", query)


def baselines() -> str:
    return f"{ROOT}/baselines"


def node(name: str, **query: str | None) -> str:
    if _PLAIN_NAME.fullmatch(name):
        return _address(f"nodes/{name}", query)
    return _address("nodes/", {"name": name, **query})


def run(run_id: str) -> str:
    return f"{ROOT}/runs/{run_id}"


def judgement(check_id: str) -> str:
    """Return the address of all that one `check`, `run` or `fleet check` found."""
    return f"{ROOT}/verdicts/{check_id}"


def verdict(check: Check) -> str:
    """Return the address of one verdict, which may be a row of a fleet's judgement."""
    return _address(f"verdicts/{check.check}", {"node": check.node, "run": check.run})


def _address(path: str, query: dict[str, str | int | None] | dict[str, str | None]) -> str:
    given = urlencode({name: value for name, value in query.items() if value}, errors="backslashreplace")
    return f"{ROOT}/{path}?{given}" if given else f"{ROOT}/{path}"
