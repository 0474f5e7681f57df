"""A verdict in Prefect: artifacts for the UI, and an event for automations."""

import base64
from collections.abc import Sequence

from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact

from trainprint.core.findings import Finding
from trainprint.core.text import escape_markdown
from trainprint.fleet.outputs import distinct_findings, overview, to_drain
from trainprint.report.charts import loss_chart_svg
from trainprint.report.markdown import check_as_markdown, fleet_as_markdown
from trainprint.store.listing import readable
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.events import emit_verdict

_MAX_CURVES = 5


def publish_check(store: Store, check: Check) -> None:
    facts = {name: getattr(check, name) for name in ("verdict", "exit_code", "check", "report", "suspects", "drill")}
    emit_verdict(facts | {"reason": f"{check.node}: {check.reason}", "drain": to_drain([check])})
    _publish_curve(store, check)
    if check.expectations:
        rows = [{name: str(value) for name, value in outcome.items()} for outcome in check.expectations]
        create_table_artifact(rows, key="expectations", description="Great Expectations' results")
    publish_findings(check.findings)
    create_markdown_artifact(check_as_markdown(check), key="verdict", description=check.verdict)


def publish_fleet(store: Store, checks: Sequence[Check]) -> None:
    told = overview(checks)
    emit_verdict(told)
    distinct = {check.fingerprint: check for check in reversed(checks) if check.fingerprint}
    for check in sorted(distinct.values(), key=lambda check: not check.exit_code)[:_MAX_CURVES]:
        _publish_curve(store, check)
    publish_findings(distinct_findings(checks))
    create_markdown_artifact(fleet_as_markdown(checks), key="fleet-verdict", description=told["verdict"])


def publish_findings(findings: Sequence[Finding]) -> None:
    if findings:
        rows = [finding.to_json() | {"tensors": ", ".join(finding.tensors)} for finding in findings]
        create_table_artifact(rows, key="findings", description="What the run shows about itself")


def _publish_curve(store: Store, check: Check) -> None:
    runs = {run.run: run for run in readable(store.run, filter(None, (check.run, check.baseline)), [])}
    run = runs.get(check.run or "")
    if run and any(loss is not None for loss in run.losses):
        baseline = None if check.baseline == check.run else runs.get(check.baseline or "")
        svg = loss_chart_svg(run, baseline, check.divergence.step if check.divergence else None)
        image = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        create_image_artifact(image, key="loss", description=escape_markdown(f"Loss on {check.node}, {check.verdict}"))
