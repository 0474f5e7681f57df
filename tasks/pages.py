"""Tells flows where the server's pages are. The server leaves that in one of Prefect's variables."""

from dataclasses import asdict, dataclass

from prefect.exceptions import PrefectHTTPStatusError
from prefect.variables import Variable

_VARIABLE = "trainprint-pages"


@dataclass(frozen=True)
class Pages:
    url: str
    """The server's address, as a browser on another machine would give it."""
    store: str


def publish_pages(pages: Pages) -> None:
    Variable.set(_VARIABLE, asdict(pages), overwrite=True)


def served_pages() -> Pages | None:
    """Return None on a Prefect server that trainprint did not start."""
    try:
        value = Variable.get(_VARIABLE)
    except PrefectHTTPStatusError:
        return None
    return Pages(str(value.get("url")), str(value.get("store"))) if isinstance(value, dict) else None
