"""`fleet clear`: lifts the faults of nodes that were repaired or retired."""

import getpass
from collections.abc import Sequence
from datetime import UTC, datetime

from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.fleet.devices import forget_devices
from trainprint.store.fleets import Clear, add_clear
from trainprint.store.records import new_id
from trainprint.store.store import Store
from trainprint.verdicts.state import node_states

_MAX_REASON_LENGTH = 4000


def clear_nodes(store: Store, nodes: Sequence[str], reason: str, problems: list[StoreError]) -> list[Clear]:
    """Lift the nodes' faults, and set their runs so far aside. Nothing is written if one of them is unknown."""
    if not reason.strip() or len(reason) > _MAX_REASON_LENGTH:
        raise UsageError(f"--reason must say what was done, in at most {_MAX_REASON_LENGTH:,} characters")
    states = node_states(store, problems)
    if unknown := [node for node in nodes if node not in states]:
        raise UsageError(f"the node '{unknown[0]}' has no verdict to clear.{did_you_mean(unknown[0], states)}")
    clears = [
        Clear(new_id(), datetime.now(UTC), node, reason, _user(), sorted(states[node].open_faults)) for node in nodes
    ]
    for clear in clears:
        add_clear(store, clear)
        forget_devices(store, clear.node)
    return clears


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
