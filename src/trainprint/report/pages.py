"""The pages of a verdict, a run, a comparison, a diff and a fleet's judgement."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from markupsafe import Markup

from trainprint.comparison.runs import Comparison
from trainprint.core.diff_result import Diff
from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.places import Divergence
from trainprint.core.progress import announce
from trainprint.core.text import counted
from trainprint.core.verdict import Next, severity, worst
from trainprint.fleet.health import Health
from trainprint.fleet.outputs import distinct_findings, is_drill, to_drain
from trainprint.report import charts
from trainprint.report.rendering import command, natural_order, render
from trainprint.report.spread_map import spread_map
from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace
from trainprint.verdicts.advice import ADVICE, advice_on

_MAX_CHARTS = 6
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
    page = render(
        "diff.html",
        served=False,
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


def run_page(
    store: Store, run: Run, verdicts: Sequence[Check], *, now: Health | None = None, served: bool = False
) -> str:
    """Draw a run under the last of its verdicts."""
    if not verdicts:
        return _unjudged_page(store, run, now, served)
    return check_page(store, verdicts[-1], shown=run, verdicts=verdicts, now=now, served=served)


def check_page(
    store: Store,
    check: Check,
    *,
    shown: Run | None = None,
    verdicts: Sequence[Check] = (),
    now: Health | None = None,
    served: bool = False,
) -> str:
    """Draw a verdict. The page of a run names it as `shown`, with all its `verdicts`. `now` is the node's state."""
    # Two runs that disagree are drawn against each other: the difference is between them.
    between_runs = check.verdict == "nondeterministic" and check.rerun is not None
    other_id, against = (check.rerun, "rerun") if between_runs else (check.baseline, "baseline")
    run, other = (_readable(store, run_id) for run_id in (check.run, other_id if other_id != check.run else None))
    divergence, subject = check.divergence, f"{check.name or 'No run'} on {check.node}"
    if check.device.is_accelerator:
        subject += f", {check.device.name}"
    if shown and shown.run != check.run:
        subject += ". The verdict is on two runs, of which this page draws the other"
        run, other, against, divergence = shown, run, "judged run", None
    return render(
        "run.html",
        served=served,
        word=check.headline,
        colour=charts.VERDICT_COLOURS[check.verdict],
        subject=subject,
        node=check.node,
        now=now,
        verdicts=verdicts if len(verdicts) > 1 else [],
        reason=check.reason,
        advice=advice_on(check),
        time=check.checked,
        ids={"run": check.run, "rerun": check.rerun, "baseline": check.baseline, "check": check.check},
        changes=check.changes,
        expectations=check.expectations,
        notes=check.notes,
        findings=check.findings,
        **_evidence(store, run, other, against, divergence),
        **_of_diff(check.diff),
    )


def _unjudged_page(store: Store, run: Run, now: Health | None, served: bool) -> str:
    return render(
        "run.html",
        served=served,
        node=run.lead_node,
        now=now,
        word="no verdict",
        colour=charts.VERDICT_COLOURS["inconclusive"],
        subject=f"{run.name} on {run.node}",
        reason=f"This run is {run.status}, and no stored verdict names it.",
        advice=command(store, "check", run.run),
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
    return render(
        "run.html",
        served=False,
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


def fleet_page(checks: Sequence[Check], *, served: bool = False) -> str:
    places = {node: place for place, node in enumerate(sorted({check.node for check in checks}, key=natural_order))}
    checks = sorted(checks, key=lambda check: places[check.node])
    verdict = worst(checks).verdict
    drain = sorted(to_drain(checks), key=natural_order)
    attention = sorted((check for check in checks if check.exit_code), key=severity)
    # A row with no node is about the store.
    nodes, failing = (len({check.node for check in each} - {""}) for each in (checks, attention))
    workloads = _by_workload(checks)
    timed = [name for name, own in workloads.items() if any(check.metrics.get("step_time_p50_ms") for check in own)]
    return render(
        "fleet.html",
        served=served,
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
        counts=sorted(
            Counter(check.verdict for check in _worst_of_each_node(checks) if check.node).items(),
            key=lambda pair: pair[0].position,
        ),
        squares={name: _worst_of_each_node(own) for name, own in workloads.items()},
        timing=charts.side_by_side(charts.fleet_chart_svg, {name: workloads[name] for name in timed[:_MAX_CHARTS]}),
        findings=distinct_findings(checks),
        attention=_grouped_by_reason(attention),
        **_of_diff(next((check.diff for check in (*attention, *checks) if check.diff), None)),
        changes={name: pair for check in attention if check.verdict == "drift" for name, pair in check.changes.items()},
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


def _worst_of_each_node(checks: Sequence[Check]) -> list[Check]:
    return [worst(own) for _, own in itertools.groupby(checks, lambda check: check.node)]


def _grouped_by_reason(checks: Sequence[Check]) -> list[list[Check]]:
    """Group the checks with the same reason, so that an upgrade of a thousand nodes is one row."""
    groups: dict[tuple[str, ...], list[Check]] = {}
    for check in checks:
        groups.setdefault((check.verdict, check.name, check.reason), []).append(check)
    return list(groups.values())
