"""The Prefect events that automations listen for."""

from collections.abc import Mapping
from typing import Any

from prefect.events import emit_event
from prefect.runtime import deployment, flow_run

PASSED = "trainprint.verdict.passed"
FAILED = "trainprint.verdict.failed"
FINISHED = "trainprint.schedule.finished"


def schedule_resource(name: str) -> str:
    return f"trainprint.schedule.{name}"


def emit_verdict(facts: Mapping[str, Any]) -> None:
    """Emit a verdict's event from at least `verdict`, `exit_code` and `reason`. Chat services show its `text`."""
    text = f"trainprint: {facts['verdict']}. {facts['reason']}"
    payload = {
        "schema": 1,
        "drain": [],
        "suspects": [],
        "drill": False,
        **facts,
        "schedule": deployment.name,
        "flow_run": flow_run.id,
    }
    resource = {"prefect.resource.id": f"trainprint.verdict.{flow_run.id}", "prefect.resource.name": facts["verdict"]}
    emit_event(FAILED if facts["exit_code"] else PASSED, resource, payload=payload | {"text": _as_chat_text(text)})


def emit_finished() -> None:
    if deployment.name:
        emit_event(FINISHED, {"prefect.resource.id": schedule_resource(deployment.name)})


def _as_chat_text(text: str) -> str:
    """Escape the text, since Slack reads <...> as a link or as a call to the whole channel."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
