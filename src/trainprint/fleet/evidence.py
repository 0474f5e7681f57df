"""Reads the runs that say something about a node today, and sorts them by node, device and workload."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from trainprint.core.errors import StoreError
from trainprint.core.progress import progress_bar
from trainprint.fleet.memory import Memory
from trainprint.store.baselines import move_numbers
from trainprint.store.fleets import fleet_ids
from trainprint.store.listing import readable_in_threads
from trainprint.store.records import Run, id_floor, key_of
from trainprint.store.store import Store

_CLOCK_TOLERANCE = timedelta(minutes=10)


class Slot(NamedTuple):
    """What gets one verdict."""

    node: str
    device: str | None
    workload: str


@dataclass
class Evidence:
    slots: dict[Slot, list[Run]] = field(default_factory=dict)
    """Oldest first, without reruns. A run from the future comes before all others: it cannot be the latest word."""
    reruns: dict[str, Run] = field(default_factory=dict)
    """By the run that each repeats."""
    future: set[str] = field(default_factory=set)
    stale: dict[str, str] = field(default_factory=dict)
    """The newest run known of each node that has none to be judged by."""


def slot_of(run: Run) -> Slot:
    return Slot(run.node, run.device.get("name"), key_of(run.workload))


def gather(
    store: Store, max_age: timedelta, memory: Memory, ordered: Collection[str], problems: list[StoreError]
) -> Evidence:
    """The runs in `ordered` were made just now, whatever their nodes' clocks say."""
    now = datetime.now(UTC)
    floor, ceiling = id_floor(now - max_age), id_floor(now + _CLOCK_TOLERANCE)
    # What is older than the last judgement has had its turn, and `memory` knows its node.
    unjudged = min([floor, *(fleet_ids(store)[-1:] or [""])])
    ids = [run_id for run_id in store.ids("runs") if run_id >= unjudged or run_id in ordered]
    heard, runs = dict(memory.heard), []
    with progress_bar("reading runs") as progress:
        for number, run in enumerate(readable_in_threads(store.run, ids, problems), 1):
            progress(number, len(ids))
            if run.dry or run.workload.get("remedies") or run.run in memory.cleared_runs:
                continue
            if run.run in ordered or (run.run >= floor and not _is_cleared(run.node, run.run, memory)):
                runs.append(replace(run, settings={"warmup": (run.settings or {}).get("warmup", 1)}, epochs=[]))
            elif run.rerun_of is None and run.workload.get("determinism") != "off":
                heard[run.node] = run.run

    evidence = Evidence(future={run.run for run in runs if run.run > ceiling and run.run not in ordered})
    runs.sort(key=lambda run: (run.run not in evidence.future, run.run in ordered))
    firsts = {run.run: run for run in runs if run.rerun_of is None}
    for run in runs:
        first = firsts.get(run.rerun_of or "")
        if first and run.fingerprint and slot_of(run) == slot_of(first) and run.platform == first.platform:
            evidence.reruns.setdefault(first.run, run)
    evidence.slots = _without_experiments(store, _by_slot(list(firsts.values())), ordered)
    present = {slot.node for slot in evidence.slots}
    evidence.stale = {
        node: run_id for node, run_id in heard.items() if node not in present and not _is_cleared(node, run_id, memory)
    }
    return evidence


def _is_cleared(node: str, run_id: str, memory: Memory) -> bool:
    return node in memory.cleared and run_id < memory.cleared[node].clear


def _by_slot(runs: list[Run]) -> dict[Slot, list[Run]]:
    """A run that failed early knows neither its device nor a script's ranks, and goes with the node's others."""

    def job(run: Run) -> tuple[str, str]:
        return run.node, key_of(run.workload | ({"ranks": None} if "script" in run.workload else {}))

    known = {job(run): slot_of(run) for run in runs if run.device} if not all(run.device for run in runs) else {}
    slots = defaultdict(list)
    for run in runs:
        slots[slot_of(run) if run.device else known.get(job(run), slot_of(run))].append(run)
    return slots


def _without_experiments(store: Store, slots: dict[Slot, list[Run]], ordered: Collection[str]) -> dict[Slot, list[Run]]:
    """One node's trials with determinism off, such as `audit` makes, say nothing about the node."""
    nodes = defaultdict(set)
    for slot, runs in slots.items():
        if runs[-1].workload.get("determinism") == "off":
            nodes[slot.workload].add(slot.node)
    trials = {key for key in nodes if len(nodes[key]) == 1 and not move_numbers(store, key)}
    return {slot: runs for slot, runs in slots.items() if slot.workload not in trials or runs[-1].run in ordered}
