"""The Prefect events that automations listen for."""

from collections.abc import Mapping
from typing import Any

from prefect.events import emit_event
from prefect.runtime import deployment, flow_run

from trainprint.report.alerts import alert_of

PASSED = "trainprint.verdict.passed"
FAILED = "trainprint.verdict.failed"
FINISHED = "trainprint.schedule.finished"


def schedule_resource(name: str) -> str:
    return f"trainprint.schedule.{name}"


def emit_verdict(facts: Mapping[str, Any]) -> None:
    """Emit a verdict's event from at least `verdict`, `exit_code` and `reason`."""
    payload = alert_of({**facts, "schedule": deployment.name, "flow_run": flow_run.id})
    resource = {"prefect.resource.id": f"trainprint.verdict.{flow_run.id}", "prefect.resource.name": facts["verdict"]}
    emit_event(FAILED if facts["exit_code"] else PASSED, resource, payload=payload)


def emit_finished() -> None:
    if deployment.name:
        emit_event(FINISHED, {"prefect.resource.id": schedule_resource(deployment.name)})
