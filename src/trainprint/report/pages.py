"""Self-contained HTML pages. They hold no script and ask for nothing, and users' text is escaped everywhere."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup

from trainprint import __version__
from trainprint.comparison.runs import Comparison
from trainprint.core.diff_result import Diff
from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.places import Divergence
from trainprint.core.progress import announce
from trainprint.core.text import counted, printable
from trainprint.core.verdict import Next, Verdict, severity, worst
from trainprint.fleet.outputs import distinct_findings, is_drill, to_drain
from trainprint.report import charts
from trainprint.report.spread_map import spread_map
from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace
from trainprint.verdicts.advice import ADVICE, advice_on
from trainprint.verdicts.state import NodeState

_MAX_HISTORY_ROWS = 500
_MAX_CHARTS = 12
_RUNG_TITLES = {"fp64": "Both sides in fp64", "native": "Each side in its own precision"}
_VERDICT_LIKE = {
    "equal": "match",
    "rounding": "match",
    "precision": "drift",
    "different": "corrupt",
    "inconclusive": "inconclusive",
}
_ADVICE_ON_A_DIFF = {
    0: ADVICE[Next.NONE],
    1: "Look at the first place that is wrong. What follows it may only carry its error on.",
    3: "Remove the cause, and diff again.",
}


def with_page(store: Store, check: Check) -> Check:
    """Store the verdict's page, and return the check with the page's path."""
    return _with_report(check, _stored(store, check.check, check_page(store, check)))


def with_fleet_page(store: Store, checks: Sequence[Check]) -> list[Check]:
    """Store one page for all the rows of a judgement, and return the rows with its path."""
    path = _stored(store, checks[0].check, fleet_page(checks))
    return [_with_report(check, path) for check in checks]


def with_diff_page(store: Store, diff: Diff, first: Run, second: Run) -> Diff:
    page = _render(
        "diff.html",
        word=diff.result,
        colour=charts.VERDICT_COLOURS[_VERDICT_LIKE[diff.result]],
        subject=f"{second.name} on {second.node}, against {first.name} on {first.node}",
        reason=diff.reason,
        advice=_ADVICE_ON_A_DIFF[diff.exit_code],
        time=second.started,
        changes=first.workload.changes_to(second.workload) | first.platform.changes_to(second.platform),
        **_of_diff(diff),
    )
    return replace(diff, report=_stored(store, new_id(), page))


def _with_report(check: Check, path: str | None) -> Check:
    return replace(check, report=path, diff=check.diff and replace(check.diff, report=path))


def _of_diff(diff: Diff | None) -> dict[str, Any]:
    drawn = {}
    for rung, title in _RUNG_TITLES.items():
        if diff and (rows := [each for each in diff.tensors if each.rung == rung]):
            drawn[f"{title}, at step {rows[0].step}"] = Markup(charts.error_chart_svg(rows))
    return {"diff": diff, "diff_charts": drawn}


def check_page(store: Store, check: Check) -> str:
    # Two runs that disagree are drawn against each other: the difference is between them.
    between_runs = check.verdict == "nondeterministic" and check.rerun is not None
    other_id, against = (check.rerun, "rerun") if between_runs else (check.baseline, "baseline")
    run, other = (_readable(store, run_id) for run_id in (check.run, other_id if other_id != check.run else None))
    return _render(
        "run.html",
        word=check.headline,
        colour=charts.VERDICT_COLOURS[check.verdict],
        subject=f"{check.name} on {check.node}",
        reason=check.reason,
        advice=advice_on(check),
        time=check.checked,
        ids={"run": check.run, "rerun": check.rerun, "baseline": check.baseline, "check": check.check},
        changes=check.changes,
        expectations=check.expectations,
        notes=check.notes,
        findings=check.findings,
        **_evidence(store, run, other, against, check.divergence),
        **_of_diff(check.diff),
    )


def unjudged_page(store: Store, run: Run) -> str:
    return _render(
        "run.html",
        word="no verdict",
        colour=charts.VERDICT_COLOURS["inconclusive"],
        subject=f"{run.name} on {run.node}",
        reason=f"This run is {run.status}, and has not been checked.",
        advice=f"trainprint check {run.run}",
        time=run.started,
        ids={"run": run.run},
        changes={},
        expectations=[],
        notes=list(filter(None, [run.error, *run.notes])),
        findings=run.reported_findings,
        **_evidence(store, run, None, "", None),
    )


def comparison_page(store: Store, first: Run, second: Run, comparison: Comparison) -> str:
    locate = f"trainprint explain {second.run} --against {first.run}"
    return _render(
        "run.html",
        word="equal" if comparison.equal else "different",
        colour=charts.VERDICT_COLOURS["match" if comparison.equal else "corrupt"],
        subject=f"{second.name} on {second.node}, against {first.name} on {first.node}",
        reason=comparison.reason,
        advice=ADVICE[Next.NONE] if comparison.equal else f"To look for the operator: {locate}",
        time=second.started,
        ids={"this run": second.run, "other run": first.run},
        changes=comparison.changes,
        expectations=[],
        notes=comparison.notes,
        **_evidence(store, second, first, "other run", comparison.divergence),
    )


def fleet_page(checks: Sequence[Check]) -> str:
    checks = sorted(checks, key=lambda check: _natural(check.node))
    verdict = worst(checks).verdict
    drain = sorted(to_drain(checks), key=_natural)
    attention = sorted((check for check in checks if check.exit_code), key=severity)
    # A row with no node is about the store.
    nodes, failing = (len({check.node for check in each} - {""}) for each in (checks, attention))
    workloads = _by_workload(checks)
    timed = [name for name, own in workloads.items() if any(check.metrics.get("step_time_p50_ms") for check in own)]
    return _render(
        "fleet.html",
        word=verdict,
        colour=charts.VERDICT_COLOURS[verdict],
        subject=f"Fleet of {counted(nodes, 'node')}",
        reason=f"{nodes - failing:,} passed, and {failing:,} did not."
        if failing or not attention
        else attention[0].reason,
        advice=f"Drain {len(drain):,}{' (a drill)' if is_drill(checks) else ''}:"
        if drain
        else ADVICE[attention[0].next if attention else Next.NONE],
        time=max((check.checked for check in checks), default=None),
        drain=drain,
        counts=sorted(Counter(check.verdict for check in checks).items(), key=lambda pair: pair[0].position),
        workloads=workloads,
        timing={name: Markup(charts.fleet_chart_svg(workloads[name])) for name in timed[:_MAX_CHARTS]},
        findings=distinct_findings(checks),
        attention=_grouped_by_reason(attention),
        **_of_diff(next((check.diff for check in (*attention, *checks) if check.diff), None)),
        changes={name: pair for check in attention if check.verdict == "drift" for name, pair in check.changes.items()},
    )


def history_page(node: str, state: NodeState, checks: Sequence[Check]) -> str:
    """Draw a node's present state above its verdicts, which are given oldest first."""
    present, failed = state.present, len([check for check in checks if check.exit_code])
    workloads = list(_by_workload(checks).items())[-_MAX_CHARTS:]
    return _render(
        "history.html",
        word=present.headline if present else "no verdict",
        colour=charts.VERDICT_COLOURS[present.verdict if present else Verdict.INCONCLUSIVE],
        subject=f"History of {node}: {counted(len(checks), 'verdict')}, of which {failed:,} did not pass",
        reason=present.reason if present else "No verdict stands on this node. Only a new run can pass it.",
        advice=advice_on(present) if present else ADVICE[Next.RETRY],
        time=checks[-1].checked,
        charts={name: Markup(charts.history_chart_svg(own)) for name, own in workloads},
        checks=checks[::-1][:_MAX_HISTORY_ROWS],
    )


def _evidence(
    store: Store, run: Run | None, other: Run | None, against: str, divergence: Divergence | None
) -> dict[str, Any]:
    drawn: dict[str, str] = {}
    if run and any(loss is not None for loss in run.losses):
        drawn["loss"] = charts.loss_chart_svg(run, other, divergence.step if divergence else None, against)
    if run and run.step_times_ms:
        drawn["times"] = charts.step_time_chart_svg(run, other, against)
    if run and other and divergence:
        try:
            spread = spread_map(StoredTrace(store, other), StoredTrace(store, run), divergence.step, divergence.rank)
        except DamagedFileError:
            spread = None
        if spread:
            drawn["spread"] = charts.spread_chart_svg(spread)
    return {
        "run": run,
        "against": against,
        "divergence": divergence,
        "charts": {name: Markup(svg) for name, svg in drawn.items()},
    }


def _stored(store: Store, check_id: str, page: str) -> str | None:
    try:
        store.files.create(path := f"reports/{check_id}.html", page.encode())
    except StoreError as error:
        # The verdict matters more than its page.
        announce(f"the verdict has no page: {error}")
        return None
    return store.full_path(path)


def _readable(store: Store, run_id: str | None) -> Run | None:
    """Return the run, or None if it is damaged. A verdict about a damaged file still gets its page."""
    try:
        return store.run(run_id) if run_id else None
    except DamagedFileError:
        return None


def _by_workload(checks: Sequence[Check]) -> dict[str, list[Check]]:
    groups: dict[str, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.name, []).append(check)
    return groups


def _grouped_by_reason(checks: Sequence[Check]) -> list[tuple[Check, list[str]]]:
    """Group the checks with the same reason, so that an upgrade of a thousand nodes is one row."""
    groups: dict[tuple[str, ...], tuple[Check, list[str]]] = {}
    for check in checks:
        device = check.device.name
        label = f"{check.node} ({device})" if device and device != "cpu" else check.node
        groups.setdefault((check.verdict, check.name, check.reason), (check, []))[1].append(label)
    return list(groups.values())


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _shown(value: Any) -> Any:
    if isinstance(value, Markup):
        return value
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S} UTC"
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(version=__version__, colours=charts.VERDICT_COLOURS, **values)


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("trainprint.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
