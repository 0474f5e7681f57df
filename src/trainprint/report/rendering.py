"""Fills the HTML templates. A page holds no script and asks for nothing, and users' text is escaped everywhere."""

import functools
import re
import shlex
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup

from trainprint import __version__
from trainprint.core.text import counted, printable
from trainprint.fleet.health import State
from trainprint.report import addresses
from trainprint.report.charts import VERDICT_COLOURS
from trainprint.store.store import Store

STATE_COLOURS = {
    State.DRAIN: VERDICT_COLOURS["corrupt"],
    State.REVIEW: VERDICT_COLOURS["drift"],
    State.UNKNOWN: VERDICT_COLOURS["inconclusive"],
    State.SOUND: VERDICT_COLOURS["match"],
}
"""From the worst state to the best."""


def render(template: str, *, served: bool, **values: Any) -> str:
    """A page that is `served` links to the server's other pages. Any other is a single file with no links."""
    return _templates(served).get_template(template).render(**values)


def command(store: Store, *words: str) -> str:
    """Return a trainprint command on this store, quoted so that it is safe to paste into a shell."""
    return shlex.join(["trainprint", *words, "--store", store.location])


def natural_order(name: str) -> list[str]:
    """Sort gpu9 before gpu10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _shown(value: Any) -> Any:
    if isinstance(value, Markup):
        return value
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M} UTC"
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else printable(str(value))


@functools.cache
def _templates(served: bool) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainprint.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(
        served=served, address=addresses, counted=counted, version=__version__, colours=VERDICT_COLOURS | STATE_COLOURS
    )
    return templates
