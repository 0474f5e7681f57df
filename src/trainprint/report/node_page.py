"""A node's page: its present state, what stands against it, each of its devices, and its history."""

from collections.abc import Sequence
from datetime import UTC, datetime

from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.core.verdict import Next
from trainprint.fleet.health import State, health_of, trained_at
from trainprint.report import charts
from trainprint.report.history import without_repeats
from trainprint.report.rendering import STATE_COLOURS, command, natural_order, render
from trainprint.store.check_index import checks_on, read_index
from trainprint.store.fleets import Clear, read_clears
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.verdicts.advice import ADVICE, advice_on
from trainprint.verdicts.saved_states import present_state
from trainprint.verdicts.state import NodeState

DAY_SECONDS = 24 * 3600
_MAX_HISTORY_ROWS = 500
_MAX_CHARTS = 6


def node_page(
    store: Store,
    node: str,
    problems: list[StoreError],
    *,
    max_age: tuple[float, str] = (DAY_SECONDS, "24h"),
    served: bool = False,
) -> str:
    """`max_age` is how long a pass counts, in seconds and in words."""
    hiding: list[StoreError] = []
    state = present_state(store, node, hiding)
    health = health_of(store, node, state, hiding, *max_age)
    stored = checks_on(store, node, problems, limit=_MAX_HISTORY_ROWS)
    # A run on several hosts is filed under one of them, and its fault stands only against the suspects.
    checks = without_repeats(
        [check for check in stored if node in (check.suspects or [node]) or check.verdict != "corrupt"]
    )
    clears = [clear for clear in read_clears(store, problems) if clear.node == node]
    if not (checks or clears or state.present):
        if hiding:
            raise hiding[0]
        known = read_index(store, ["node"], [])["node"].unique().to_pylist()
        raise UsageError(f"there is no verdict on a node '{node}'.{did_you_mean(node, known)}")
    events: list[Check | Clear] = [*checks, *clears]
    events.sort(key=lambda each: each.clear if isinstance(each, Clear) else each.check, reverse=True)
    return render(
        "node.html",
        served=served,
        word=health.state,
        colour=STATE_COLOURS[health.state],
        subject=node,
        reason=health.reason,
        advice=_advice(health.state, health.check),
        time=checks[-1].checked if checks else None,
        problems=problems,
        trained=lambda check: datetime.fromtimestamp(trained_at(check), UTC),
        deciding=health.check,
        faults=sorted(state.open_faults.values(), key=lambda check: check.check, reverse=True),
        clear_command=command(store, "fleet", "clear", node, "--reason", "what was done"),
        devices=_by_device(state),
        charts=charts.side_by_side(charts.history_chart_svg, _timed(checks)),
        verdicts=len(checks),
        failures=sum(1 for check in checks if check.exit_code),
        events=events,
        has_more=len(stored) == _MAX_HISTORY_ROWS,
        cleared_runs=state.cleared_runs,
    )


def _advice(state: State, check: Check | None) -> str:
    if check and (check.exit_code or state is State.SOUND):
        return advice_on(check)
    return ADVICE[Next.RETRY] if check else "Run a job on this node. Only a new verdict can pass it."


def _by_device(state: NodeState) -> list[Check]:
    """Return the verdict that counts for each device and workload. A standing fault outranks a later pass."""
    faults = {(each.name, each.workload_key, each.device.key): each for each in state.open_faults.values()}
    checks = [check for check in (state.latest | faults).values() if check.device.name]
    return sorted(checks, key=lambda check: (natural_order(check.device.name or ""), check.name))


def _timed(checks: Sequence[Check]) -> dict[str, list[Check]]:
    """Group the verdicts by workload, and keep the workloads that ran last and were ever timed."""
    groups: dict[str, list[Check]] = {}
    for check in reversed(checks):
        groups.setdefault(check.name, []).append(check)
    timed = [
        (name, own[::-1]) for name, own in groups.items() if any(each.metrics.get("step_time_p50_ms") for each in own)
    ]
    return dict(timed[:_MAX_CHARTS])
