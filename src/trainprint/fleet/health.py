"""Says whether a node may take work, from the verdicts in the store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from trainprint.core.errors import StoreError
from trainprint.core.text import counted
from trainprint.core.verdict import Next
from trainprint.store.records import Check, time_of
from trainprint.store.store import Store
from trainprint.verdicts.saved_states import present_state
from trainprint.verdicts.state import CLOCK_TOLERANCE_SECONDS, NodeState


class State(StrEnum):
    SOUND = "sound"
    REVIEW = "review"
    DRAIN = "drain"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Health:
    state: State
    reason: str
    check: Check | None = None
    """The verdict that decides the state."""


def node_health(store: Store, node: str, max_age_seconds: float) -> Health:
    problems: list[StoreError] = []
    return health_of(store, node, present_state(store, node, problems), problems, max_age_seconds)


def health_of(
    store: Store,
    node: str,
    state: NodeState,
    problems: Sequence[StoreError],
    max_age_seconds: float,
    limit: str = "--max-age",
) -> Health:
    """Judge a state that was read already. `limit` is what the reader knows the maximum age as."""
    now = time.time()
    recent = {key: check for key, check in state.latest.items() if trained_at(check) >= now - max_age_seconds}
    check = NodeState(state.open_faults, recent).present
    if check and check.exit_code == 1:
        where = f" on {check.device.name}" if check.device.is_accelerator else ""
        reason = f"{check.headline}{where}: {check.reason}"
        return Health(State.DRAIN if check.next is Next.DRAIN else State.REVIEW, reason, check)
    if problems:
        return Health(State.UNKNOWN, f"{problems[0]}. It may hide a fault.")
    if check is None:
        return Health(State.UNKNOWN, _why_no_verdict(store, node, state, now, limit))
    if check.exit_code:
        return Health(State.UNKNOWN, f"{check.headline}: {check.reason}", check)
    if max(map(trained_at, recent.values())) > now + CLOCK_TOLERANCE_SECONDS:
        return Health(State.UNKNOWN, "Its last run is dated in the future: set the node's clock.", check)
    devices = counted(len({each.device.key for each in recent.values()}), "device")
    reason = f"{check.headline} on {devices}, last checked {ago(now - max(map(trained_at, recent.values())))}."
    if stale := len(state.latest) - len(recent):
        reason += f" Left out: {counted(stale, 'verdict')} older than {limit}."
    return Health(State.SOUND, reason, check)


def _why_no_verdict(store: Store, node: str, state: NodeState, now: float, limit: str) -> str:
    if state.latest:
        last = max(map(trained_at, state.latest.values()))
        return f"It was last checked {ago(now - last)}, which is longer ago than {limit}."
    if state.last_clear:
        return "It has had no verdict since it was cleared."
    return f"There is no verdict on '{node}' in the store '{store.location}'."


def trained_at(check: Check) -> float:
    """Judging an old run again does not make it news."""
    return time_of(max(filter(None, (check.run, check.rerun)), default=check.check))


def ago(seconds: float) -> str:
    minutes = max(0, int(seconds // 60))
    if minutes < 120:
        return f"{counted(minutes, 'minute')} ago"
    return f"{minutes // 60} hours ago" if minutes < 48 * 60 else f"{minutes // 1440:,} days ago"
