"""Formats verdicts as Markdown, with users' text escaped."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from trainprint.core.places import Divergence
from trainprint.core.text import escape_markdown
from trainprint.core.verdict import worst
from trainprint.fleet.outputs import advice_on_fleet, group_alike, summary
from trainprint.report.charts import BLUE, GREY
from trainprint.store.records import Check, Run
from trainprint.verdicts.advice import advice_on

_MAX_ROWS = 200
_MAX_POINTS = 120


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([escape_markdown(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def check_as_markdown(check: Check, report: str) -> str:
    """`report` is Markdown that leads to the verdict's page."""
    facts = {
        "workload": check.name,
        "node": check.node,
        "device": check.device.name,
        "run": check.run,
        "baseline": check.baseline,
        "fingerprint": check.fingerprint,
    }
    parts = [
        f"## {check.headline}",
        escape_markdown(check.reason),
        f"**Next:** {escape_markdown(advice_on(check))}",
        report,
        table(["", "this run"], [(name, value) for name, value in facts.items() if value]),
    ]
    if check.findings:
        rows = [(each.code, each.step, each.reason, each.advice) for each in check.findings]
        parts.append(table(["finding", "step", "what the run shows", "what to change"], rows))
    if check.changes:
        parts.append(
            table(["changed", "baseline", "this run"], [(name, *pair) for name, pair in check.changes.items()])
        )
    return "\n\n".join(parts)


def fleet_as_markdown(checks: Sequence[Check], report: str) -> str:
    found = group_alike(checks)
    rows = [
        (each.subject[:2000], each.example.name, each.example.headline, each.example.next, each.words)
        for each in found[:_MAX_ROWS]
    ]
    parts = [
        f"## {worst(checks).verdict}",
        escape_markdown(summary(checks)),
        f"**Next:** {escape_markdown(advice_on_fleet(checks))}",
        report,
        table(["nodes", "workload", "verdict", "next", "why"], rows),
        f"And {len(found) - _MAX_ROWS:,} more rows." if len(found) > _MAX_ROWS else "",
    ]
    return "\n\n".join(filter(None, parts))


def loss_as_markdown(run: Run, baseline: Run | None, divergence: Divergence | None) -> str | None:
    """Draw the loss in Mermaid's notation. Prefect's UI would print an image's whole data URL beneath it."""
    own, others = (_finite_losses(each) for each in (run, baseline))
    curves = [others, own] if others and own.keys() <= others.keys() else [own]
    steps = list(own)[:: math.ceil(len(own) / _MAX_POINTS) or 1]
    if len(steps) < 2:
        return None
    palette = f"{GREY}, {BLUE}" if len(curves) > 1 else BLUE
    lines = [
        "```mermaid",
        f'%%{{init: {{"themeVariables": {{"xyChart": {{"plotColorPalette": "{palette}"}}}}}}}}%%',
        "xychart-beta",
        f"x-axis step {steps[0]} --> {steps[-1]}",
        "y-axis loss",
        *(f"line [{', '.join(f'{curve[step]:.8f}' for step in steps)}]" for curve in curves),
        "```",
        "The blue line is this run, drawn over the baseline's grey one." if len(curves) > 1 else "",
        f"The first difference is at step {divergence.step}." if divergence else "",
    ]
    return "\n".join(lines).strip()


def _finite_losses(run: Run | None) -> dict[int, float]:
    losses = enumerate(run.losses, run.first_step) if run else ()
    return {step: loss for step, loss in losses if loss is not None and math.isfinite(loss)}
