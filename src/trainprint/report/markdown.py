"""Formats verdicts as Markdown, with users' text escaped."""

from collections.abc import Iterable, Sequence
from typing import Any

from trainprint.core.text import escape_markdown
from trainprint.core.verdict import worst
from trainprint.fleet.outputs import group_alike, summary
from trainprint.store.records import Check

_MAX_ROWS = 200


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([escape_markdown(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def check_as_markdown(check: Check) -> str:
    facts = {
        "workload": check.name,
        "node": check.node,
        "device": check.device.name,
        "next": check.next,
        "run": check.run,
        "baseline": check.baseline,
        "fingerprint": check.fingerprint,
        "report": check.report,
    }
    parts = [
        f"## {check.headline}",
        escape_markdown(check.reason),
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


def fleet_as_markdown(checks: Sequence[Check]) -> str:
    found = group_alike(checks)
    rows = [
        (each.subject[:2000], each.example.name, each.example.headline, each.example.next, each.words)
        for each in found[:_MAX_ROWS]
    ]
    parts = [
        f"## {worst(checks).verdict}",
        escape_markdown(summary(checks)),
        table(["nodes", "workload", "verdict", "next", "why"], rows),
        f"And {len(found) - _MAX_ROWS:,} more rows." if len(found) > _MAX_ROWS else "",
        f"Report: {escape_markdown(checks[0].report)}" if checks[0].report else "",
    ]
    return "\n\n".join(filter(None, parts))
