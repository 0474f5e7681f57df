"""Verdicts as Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from trainprint.report.text import headline
from trainprint.store.records import Check
from trainprint.text import printable


def escaped(value: Any) -> str:
    """As character references, which no Markdown dialect reads as markup, HTML or a link."""
    return re.sub(r"[\\`*_{}\[\]()<>#+!|&~:@$]", lambda found: f"&#{ord(found[0])};", printable(str(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def check_as_markdown(check: Check) -> str:
    facts = {
        "workload": check.name,
        "node": check.node,
        "device": check.device.get("name"),
        "next": check.next,
        "run": check.run,
        "baseline": check.baseline,
        "fingerprint": check.fingerprint,
        "report": check.report,
    }
    parts = [
        f"## {headline(check)}",
        escaped(check.reason),
        table(["", "this run"], [(name, value) for name, value in facts.items() if value]),
    ]
    if check.changes:
        parts.append(
            table(["changed", "baseline", "this run"], [(name, *pair) for name, pair in check.changes.items()])
        )
    return "\n\n".join(parts)
