"""Reads the runs that say something about a node today, and sorts them by node, device and workload."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from trainprint.core.errors import StoreError
from trainprint.core.progress import progress_bar
from trainprint.core.workload_spec import key_of
from trainprint.store.baselines import move_numbers
from trainprint.store.fleets import fleet_ids
from trainprint.store.listing import readable_in_threads
from trainprint.store.records import Run, id_floor
from trainprint.store.store import Store
from trainprint.verdicts.state import NodeState

_CLOCK_TOLERANCE = timedelta(minutes=10)


class Slot(NamedTuple):
    """A node, a device and a workload, which together get one verdict."""

    node: str
    device: str | None
    workload: str


@dataclass(frozen=True)
class Reports:
    slots: dict[Slot, list[Run]]
    """Oldest first, without reruns. A run dated in the future comes first, so that it never hides a later one."""
    reruns: dict[str, list[Run]]
    """By the id of the run that they repeat."""
    future: set[str]
    stale: dict[str, str]
    """The newest known run of each node that has no recent one."""


def slot_of(run: Run) -> Slot:
    return Slot(run.lead_node, run.device.name, run.workload.key)


def read_reports(
    store: Store,
    max_age: timedelta,
    states: Mapping[str, NodeState],
    ordered: Collection[str],
    problems: list[StoreError],
) -> Reports:
    """The runs in `ordered` were made just now, whatever their nodes' clocks say."""
    now = datetime.now(UTC)
    floor, ceiling = id_floor(now - max_age), id_floor(now + _CLOCK_TOLERANCE)
    # Older runs that an earlier fleet check has judged are skipped. The nodes' states remember them.
    unjudged = min([floor, *(fleet_ids(store)[-1:] or [""])])
    ids = [run_id for run_id in store.ids("runs") if run_id >= unjudged or run_id in ordered]
    last_runs, runs = {node: state.last_run for node, state in states.items() if state.last_run}, []
    with progress_bar("reading runs") as progress:
        for number, run in enumerate(readable_in_threads(store.run, ids, problems), 1):
            progress(number, len(ids))
            if run.dry or run.workload.get("remedies"):
                continue
            if run.run in ordered or (run.run >= floor and not _is_cleared(states.get(run.lead_node), run.run)):
                runs.append(_without_bulk(run))
            elif run.rerun_of is None and run.workload.get("determinism") != "off":
                last_runs[run.lead_node] = run.run

    future = {run.run for run in runs if run.run > ceiling and run.run not in ordered}
    runs.sort(key=lambda run: (run.run not in future, run.run in ordered))
    reruns = defaultdict(list)
    for run in runs:
        if run.rerun_of:
            reruns[run.rerun_of].append(run)
    slots = _without_experiments(store, _by_slot([run for run in runs if run.rerun_of is None]), ordered)
    present = {node for own in slots.values() for node in own[-1].nodes}
    stale = {
        node: run_id
        for node, run_id in last_runs.items()
        if node not in present and not _is_cleared(states.get(node), run_id)
    }
    return Reports(slots, dict(reruns), future, stale)


def _without_bulk(run: Run) -> Run:
    """Drop what no verdict needs, since ten thousand runs are held at once."""
    return replace(run, settings={"warmup": (run.settings or {}).get("warmup", 1)}, epochs=[])


def _is_cleared(state: NodeState | None, run_id: str) -> bool:
    if state is None or state.last_clear is None:
        return False
    return run_id in state.cleared_runs or run_id < state.last_clear.clear


def _by_slot(runs: list[Run]) -> dict[Slot, list[Run]]:
    """A run that failed early knows neither its device nor a script's ranks, so it goes with the node's other runs."""

    def job(run: Run) -> tuple[str, str]:
        return run.lead_node, key_of(run.workload | {"ranks": None}) if run.workload.is_script else run.workload.key

    known = {} if all(run.device.name for run in runs) else {job(run): slot_of(run) for run in runs if run.device.name}
    slots = defaultdict(list)
    for run in runs:
        slots[slot_of(run) if run.device.name else known.get(job(run), slot_of(run))].append(run)
    return slots


def _without_experiments(store: Store, slots: dict[Slot, list[Run]], ordered: Collection[str]) -> dict[Slot, list[Run]]:
    """Leave out one node's trials with determinism off, such as `audit` makes. They say nothing about the node."""
    nodes = defaultdict(set)
    for slot, runs in slots.items():
        if runs[-1].workload.get("determinism") == "off":
            nodes[slot.workload].add(slot.node)
    trials = {key for key in nodes if len(nodes[key]) == 1 and not move_numbers(store, key)}
    return {slot: runs for slot, runs in slots.items() if slot.workload not in trials or runs[-1].run in ordered}
