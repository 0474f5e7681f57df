"""What earlier verdicts still mean today: the faults that stand, and the nodes that have been heard from."""

import getpass
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pyarrow.compute as pc

from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.fleet.devices import forget_devices
from trainprint.store.fleets import Clear, add_clear, fleet_ids, fleet_table, read_clears, read_fleet
from trainprint.store.listing import readable, readable_in_threads
from trainprint.store.records import Check, new_id
from trainprint.store.store import Store

_MAX_REASON_LENGTH = 4000


@dataclass
class Memory:
    standing: dict[str, Check] = field(default_factory=dict)
    """The newest word on each corrupt run that nobody has cleared, by the run's id."""
    heard: dict[str, str] = field(default_factory=dict)
    """For each node in a stored judgement, its newest run there."""
    cleared: dict[str, Clear] = field(default_factory=dict)
    """Each node's newest clear."""
    cleared_runs: set[str] = field(default_factory=set)


def remember(store: Store, problems: list[StoreError]) -> Memory:
    memory = Memory()
    for clear in read_clears(store, problems):
        memory.cleared[clear.node] = clear
        memory.cleared_runs.update(clear.runs)

    def corrupt_in(fleet_id: str) -> list[Check]:
        table = fleet_table(store, fleet_id)
        with_run = table.select(["node", "run"]).drop_null()
        memory.heard.update(zip(with_run["node"].to_pylist(), with_run["run"].to_pylist(), strict=True))
        has_any = pc.any(pc.equal(table["verdict"], "corrupt")).as_py()
        return read_fleet(store, fleet_id, verdict="corrupt") if has_any else []

    checks = readable_in_threads(store.check, store.ids("checks"), problems)
    corrupt = [check for check in checks if check.verdict == "corrupt"]
    corrupt += [check for rows in readable(corrupt_in, fleet_ids(store), problems) for check in rows]
    for check in sorted(corrupt, key=lambda check: (check.recurrence is not None, check.check)):
        if check.run and check.run not in memory.cleared_runs:
            memory.standing[check.run] = check
    return memory


def clear_nodes(store: Store, nodes: Sequence[str], reason: str, problems: list[StoreError]) -> list[Clear]:
    """Lifts the nodes' faults, and sets their runs so far aside. Nothing is written if one of them is unknown."""
    if not reason.strip() or len(reason) > _MAX_REASON_LENGTH:
        raise UsageError(f"--reason must say what was done, in at most {_MAX_REASON_LENGTH:,} characters")
    memory = remember(store, problems)
    faults: dict[str, list[str]] = {node: [] for node in memory.heard}
    for run_id, check in memory.standing.items():
        faults.setdefault(check.node, []).append(run_id)
    if unknown := [node for node in nodes if node not in faults]:
        raise UsageError(f"no verdict on the node '{unknown[0]}' is there to clear.{did_you_mean(unknown[0], faults)}")
    clears = [Clear(new_id(), datetime.now(UTC), node, reason, _user(), sorted(faults[node])) for node in nodes]
    for clear in clears:
        add_clear(store, clear)
        forget_devices(store, clear.node)
    return clears


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
