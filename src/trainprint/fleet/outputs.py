"""A judgement as a summary, JSON, JUnit XML, Prometheus text, and the list of nodes to drain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from trainprint.core.text import printable
from trainprint.fleet.hostlist import fold
from trainprint.store.records import Check
from trainprint.verdicts.advice import headline
from trainprint.verdicts.rules import VERDICTS, worst

_MAX_LIST_LENGTH = 200


@dataclass(frozen=True)
class Finding:
    """All the rows that say the same."""

    example: Check
    nodes: list[str]

    @property
    def subject(self) -> str:
        device = self.example.device.get("name")
        names = fold(self.nodes) or "(the store)"
        return f"{names} ({device})" if device not in (None, "cpu") and self.example.exit_code else names

    @property
    def words(self) -> str:
        return " ".join([self.example.reason, *self.example.notes])


def findings(checks: Sequence[Check]) -> list[Finding]:
    alike: dict[tuple[Any, ...], Finding] = {}
    for check in checks:
        device = check.device.get("name") if check.exit_code and check.verdict != "drift" else None
        example = check if device or not check.exit_code else replace(check, device={})
        key = (headline(check), check.name, check.reason, device, *check.notes)
        alike.setdefault(key, Finding(example, [])).nodes.append(check.node)
    return list(alike.values())


def fleet_verdict(checks: Sequence[Check]) -> str:
    """A drift that is allowed must not hide what is not."""
    return worst(check.verdict for check in [each for each in checks if each.exit_code] or checks)


def fleet_exit_code(checks: Sequence[Check]) -> int:
    return min((check.exit_code for check in checks), key=(1, 3, 0).index, default=3)


def to_drain(checks: Sequence[Check]) -> list[str]:
    return sorted({check.node for check in checks if check.next == "drain"})


def summary(checks: Sequence[Check]) -> str:
    """Each node counts once, under its worst verdict."""
    counts = Counter(_worst_by_node(checks).values())
    parts = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict])
    drain = fold(to_drain(checks))
    drain = drain and f" Drain {drain[:_MAX_LIST_LENGTH]}{'...' * (len(drain) > _MAX_LIST_LENGTH)}."
    return f"{counts.total():,} node{'s' * (counts.total() != 1)}{parts and ': '}{parts}.{drain}"


def overview(checks: Sequence[Check]) -> dict[str, Any]:
    first = next((check for check in checks if check.exit_code), None)
    return {
        "verdict": fleet_verdict(checks),
        "exit_code": fleet_exit_code(checks),
        "reason": summary(checks) + (f" {first.node}{first.node and ': '}{first.reason}" if first else ""),
        "check": checks[0].check,
        "drain": to_drain(checks),
        "report": checks[0].report,
    }


def as_json(checks: Sequence[Check]) -> dict[str, Any]:
    return overview(checks) | {"nodes": [check.to_json() for check in checks]}


def as_drain_list(checks: Sequence[Check]) -> str:
    return "".join(f"{printable(node)}\n" for node in to_drain(checks))


def as_junit(checks: Sequence[Check]) -> str:
    codes = Counter(check.exit_code for check in checks)
    totals = {"tests": str(len(checks)), "failures": str(codes[1]), "errors": str(codes[3])}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(
        root, "testsuite", totals, name="trainprint", timestamp=checks[0].checked.isoformat()
    )
    for check in checks:
        name = " ".join(filter(None, (check.node or "store", check.device.get("name"))))
        case = ElementTree.SubElement(
            suite, "testcase", name=printable(name), classname=printable(check.name or "fleet")
        )
        if check.exit_code:
            tag = "failure" if check.exit_code == 1 else "error"
            ElementTree.SubElement(case, tag, type=check.verdict, message=printable(check.reason))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def as_prometheus(checks: Sequence[Check]) -> str:
    by_node, drain = _worst_by_node(checks), set(to_drain(checks))
    gauges: dict[tuple[str, str], list[tuple[dict[str, str], float]]] = {
        ("fleet_exit_code", "0 pass, 1 fail, 3 no verdict."): [({}, fleet_exit_code(checks))],
        ("fleet_checked_timestamp_seconds", "When the fleet was judged."): [({}, int(checks[0].checked.timestamp()))],
        ("fleet_nodes", "Nodes, by their worst verdict."): [
            ({"verdict": verdict}, list(by_node.values()).count(verdict)) for verdict in VERDICTS
        ],
        ("node_verdict", "1 for the node's worst verdict."): [
            ({"node": node, "verdict": verdict}, 1) for node, verdict in by_node.items()
        ],
        ("node_drain", "1 if the node should be drained."): [({"node": node}, int(node in drain)) for node in by_node],
    }
    lines = []
    for (name, meaning), samples in gauges.items():
        lines += [f"# HELP trainprint_{name} {meaning}", f"# TYPE trainprint_{name} gauge"]
        for labels, value in samples:
            inside = ",".join(f'{label}="{_label(text)}"' for label, text in labels.items())
            lines.append(f"trainprint_{name}{inside and f'{{{inside}}}'} {value}")
    return "\n".join(lines) + "\n"


FORMATS: dict[str, Callable[[Sequence[Check]], str]] = {
    "junit": as_junit,
    "prometheus": as_prometheus,
    "drain": as_drain_list,
}


def _worst_by_node(checks: Sequence[Check]) -> dict[str, str]:
    rows = defaultdict(list)
    for check in checks:
        if check.node:
            rows[check.node].append(check)
    return {node: fleet_verdict(own) for node, own in rows.items()}


def _label(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"')
