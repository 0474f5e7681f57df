"""The alert on a verdict, which a webhook receives as JSON."""

from collections.abc import Mapping
from typing import Any


def alert_of(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Build an alert from at least `verdict`, `exit_code` and `reason`. Chat services show its `text`."""
    defaults = {"drain": [], "suspects": [], "drill": False, "page": None, "schedule": None, "flow_run": None}
    text = _as_chat_text(f"trainprint: {facts['verdict']}. {facts['reason']}")
    return {"schema": 1, **defaults, **facts, "text": " ".join(filter(None, [text, facts.get("page")]))}


def _as_chat_text(text: str) -> str:
    """Escape the text, since Slack reads <...> as a link or as a call to the whole channel."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
