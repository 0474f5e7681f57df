"""Writes a fleet's judgement as a summary, JSON, JUnit XML, Prometheus text, and the list of nodes to drain."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

from trainprint.core.findings import Finding
from trainprint.core.places import Device
from trainprint.core.text import counted, printable, shortened
from trainprint.core.verdict import Next, Verdict, worst
from trainprint.fleet.hostlist import fold
from trainprint.store.records import Check
from trainprint.verdicts.advice import ADVICE

_MAX_LIST_LENGTH = 200


@dataclass(frozen=True)
class RowGroup:
    """All the rows of a judgement that say the same thing."""

    example: Check
    nodes: list[str]

    @property
    def subject(self) -> str:
        device = self.example.device.name
        names = fold(self.nodes) or "(the store)"
        return f"{names} ({device})" if device not in (None, "cpu") and self.example.exit_code else names

    @property
    def words(self) -> str:
        return " ".join(
            [self.example.reason, *self.example.notes, *(f"Finding {each}" for each in self.example.findings)]
        )


def group_alike(checks: Sequence[Check]) -> list[RowGroup]:
    alike: dict[tuple[Any, ...], RowGroup] = {}
    for check in checks:
        device = check.device.name if check.exit_code and check.verdict is not Verdict.DRIFT else None
        example = check if device or not check.exit_code else replace(check, device=Device())
        key = (check.headline, check.name, check.reason, device, *check.notes)
        alike.setdefault(key, RowGroup(example, [])).nodes.append(check.node)
    return list(alike.values())


def distinct_findings(checks: Sequence[Check]) -> list[Finding]:
    """List each mistake once, however many nodes ran the script that has it."""
    return list({(check.name, each.code): each for check in checks for each in check.findings}.values())


def to_drain(checks: Sequence[Check]) -> list[str]:
    return sorted({check.node for check in checks if check.next is Next.DRAIN})


def is_drill(checks: Sequence[Check]) -> bool:
    """A judgement is a drill only if it would drain no node for a real fault, so that nobody ignores one."""
    failing = [check for check in checks if check.next is Next.DRAIN] or [check for check in checks if check.exit_code]
    return bool(failing) and all(check.drill for check in failing)


def summary(checks: Sequence[Check]) -> str:
    """Count each node once, under its worst verdict, and name those to drain."""
    counts = Counter(_worst_by_node(checks).values())
    words = counted(counts.total(), "node")
    if counts:
        words += ": " + ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in Verdict if counts[verdict])
    drain = shortened(fold(to_drain(checks)), _MAX_LIST_LENGTH)
    drill = " (a drill)" if is_drill(checks) else ""
    return f"{words}. Drain {drain}{drill}." if drain else f"{words}."


def advice_on_fleet(checks: Sequence[Check]) -> str:
    if drain := shortened(fold(to_drain(checks)), _MAX_LIST_LENGTH):
        return f"Drain {drain}{' (a drill)' if is_drill(checks) else ''}."
    return ADVICE[worst(checks).next]


def overview(checks: Sequence[Check]) -> dict[str, Any]:
    lead, reason = worst(sorted(checks, key=lambda check: check.drill)), summary(checks)
    if lead.exit_code:
        reason += f" {lead.node}: {lead.reason}" if lead.node else f" {lead.reason}"
    return {
        "verdict": lead.verdict,
        "exit_code": lead.exit_code,
        "reason": reason,
        "check": lead.check,
        "drain": to_drain(checks),
        "suspects": sorted({node for check in checks for node in check.suspects}),
        "drill": is_drill(checks),
        "report": lead.report,
        "diff": next((check.diff.to_json() for check in (lead, *checks) if check.diff), None),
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
    # A CI server tells cases apart by their names, which the jobs of a sweep share, as may two cards of a node.
    workloads = Counter(name for name, key in {(check.name, check.workload_key) for check in checks} if key)
    cards = Counter((check.node, check.device.name, check.name, check.workload_key) for check in checks)
    for check in checks:
        is_ambiguous = cards[check.node, check.device.name, check.name, check.workload_key] > 1
        uuid = check.device.uuid if is_ambiguous else None
        name = " ".join(filter(None, (check.node or "store", check.device.name, uuid)))
        group = f"{check.name}-{check.workload_key}" if workloads[check.name] > 1 and check.workload_key else check.name
        case = ElementTree.SubElement(suite, "testcase", name=printable(name), classname=printable(group or "fleet"))
        if check.exit_code:
            tag = "failure" if check.exit_code == 1 else "error"
            ElementTree.SubElement(case, tag, type=check.verdict, message=printable(check.reason))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def as_prometheus(checks: Sequence[Check]) -> str:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry, by_node, drain = CollectorRegistry(), _worst_by_node(checks), set(to_drain(checks))

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="trainprint", registry=registry)

    gauge("fleet_exit_code", "0 pass, 1 fail, 3 no verdict.").set(worst(checks).exit_code)
    gauge("fleet_checked_timestamp_seconds", "When the fleet was judged.").set(int(checks[0].checked.timestamp()))
    nodes, counts = gauge("fleet_nodes", "Nodes, by their worst verdict.", "verdict"), Counter(by_node.values())
    for verdict in Verdict:
        nodes.labels(verdict).set(counts[verdict])
    node_verdict = gauge("node_verdict", "1 for the node's worst verdict.", "node", "verdict")
    node_drain = gauge("node_drain", "1 if the node should be drained.", "node")
    node_drill = gauge("node_drill", "1 if the node is to be drained only because a fault was planted.", "node")
    real = set(to_drain([check for check in checks if not check.drill]))
    for node, verdict in by_node.items():
        node_drill.labels(printable(node)).set(node in drain - real)
        node_verdict.labels(printable(node), verdict).set(1)
        node_drain.labels(printable(node)).set(node in drain)
    return generate_latest(registry).decode()


FORMATS: dict[str, Callable[[Sequence[Check]], str]] = {
    "junit": as_junit,
    "prometheus": as_prometheus,
    "drain": as_drain_list,
}


def _worst_by_node(checks: Sequence[Check]) -> dict[str, Verdict]:
    rows = defaultdict(list)
    for check in checks:
        if check.node:
            rows[check.node].append(check)
    return {node: worst(own).verdict for node, own in rows.items()}
