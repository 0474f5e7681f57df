"""A verdict in Prefect: a log entry and artifacts for the UI, and an event for automations."""

from collections.abc import Sequence

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from trainprint.core.findings import Finding
from trainprint.core.text import escape_markdown
from trainprint.fleet.outputs import advice_on_fleet, distinct_findings, overview, to_drain
from trainprint.report import addresses
from trainprint.report.markdown import check_as_markdown, fleet_as_markdown, loss_as_markdown
from trainprint.store.listing import readable
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.events import emit_verdict
from trainprint.tasks.logs import log_outcome
from trainprint.tasks.pages import served_pages
from trainprint.verdicts.advice import advice_on

_MAX_CURVES = 5


def publish_check(store: Store, check: Check) -> None:
    page, where = _page_of(store, check)
    headline = f"{check.headline.upper()}: {check.name} on {check.node}. {check.reason}"
    log_outcome(check.exit_code, headline, f"Next: {advice_on(check)}", where)
    facts = {name: getattr(check, name) for name in ("verdict", "exit_code", "check", "report", "suspects", "drill")}
    emit_verdict(facts | {"reason": f"{check.node}: {check.reason}", "drain": to_drain([check]), "page": page})
    _publish_curve(store, check)
    if check.expectations:
        rows = [{name: str(value) for name, value in outcome.items()} for outcome in check.expectations]
        create_table_artifact(rows, key="expectations", description="Great Expectations' results")
    publish_findings(check.findings)
    markdown = check_as_markdown(
        check, _links(check, addresses.node(check.node), "The node") if page else escape_markdown(where)
    )
    create_markdown_artifact(markdown, key="verdict", description=check.verdict)


def publish_fleet(store: Store, checks: Sequence[Check]) -> None:
    told, (page, where) = overview(checks), _page_of(store, checks[0])
    headline = f"{told['verdict'].upper()}: {told['reason']}"
    log_outcome(told["exit_code"], headline, f"Next: {advice_on_fleet(checks)}", where)
    emit_verdict(told | {"page": page})
    distinct = {check.fingerprint: check for check in reversed(checks) if check.fingerprint}
    for check in sorted(distinct.values(), key=lambda check: not check.exit_code)[:_MAX_CURVES]:
        _publish_curve(store, check)
    publish_findings(distinct_findings(checks))
    markdown = fleet_as_markdown(
        checks, _links(checks[0], addresses.fleet(), "The fleet") if page else escape_markdown(where)
    )
    create_markdown_artifact(markdown, key="fleet-verdict", description=told["verdict"])


def publish_findings(findings: Sequence[Finding]) -> None:
    if findings:
        rows = [finding.to_json() | {"tensors": ", ".join(finding.tensors)} for finding in findings]
        create_table_artifact(rows, key="findings", description="What the run shows about itself")


def _page_of(store: Store, check: Check) -> tuple[str | None, str]:
    """Return the URL of the verdict's page if the server shows it, and words that say where the report is."""
    pages = served_pages()
    if pages and pages.store == store.location:
        return (url := pages.url + addresses.judgement(check.check)), f"Report: {url}"
    file = f"Report: {check.report}" if check.report else "It has no report"
    if pages is None:
        return None, file
    return None, f"{file}. The server's pages show another store, so start it with --store {store.location}"


def _links(check: Check, address: str, subject: str) -> str:
    """They name no host, so that they also work through a tunnel."""
    return f"[Open the report]({addresses.judgement(check.check)}) · [{subject} now]({address})"


def _publish_curve(store: Store, check: Check) -> None:
    runs = {run.run: run for run in readable(store.run, filter(None, (check.run, check.baseline)), [])}
    run, baseline = runs.get(check.run or ""), None if check.baseline == check.run else runs.get(check.baseline or "")
    if run and (chart := loss_as_markdown(run, baseline, check.divergence)):
        create_markdown_artifact(
            chart, key="loss", description=escape_markdown(f"Loss on {check.node}, {check.verdict}")
        )
