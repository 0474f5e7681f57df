"""Reads the runs that say something about a node today, and sorts them by node, device and workload."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import dropwhile
from typing import NamedTuple

from trainprint.core.errors import StoreError
from trainprint.core.progress import progress_bar
from trainprint.store.baselines import move_numbers
from trainprint.store.check_index import checked_runs
from trainprint.store.listing import readable, readable_in_threads
from trainprint.store.records import Run, id_floor, time_of
from trainprint.store.run_lists import Judged, read_judged, read_set_aside
from trainprint.store.store import Store
from trainprint.verdicts.state import CLOCK_TOLERANCE_SECONDS, NodeState


class Slot(NamedTuple):
    """A node, a device and a workload, which together get one verdict."""

    node: str
    device: str | None
    workload: str


@dataclass(frozen=True)
class Reports:
    slots: dict[Slot, list[Run]]
    """The runs in the order in which they reached the store, without reruns."""
    reruns: dict[str, list[Run]]
    """By the id of the run that they repeat."""
    future: set[str]
    old: set[str]
    """A run that is dated in the future or before `fleet.max_age` can show a fault, but cannot pass its node."""
    stale: dict[str, str]
    """The newest known run of each node that has no recent one."""
    judged: Judged
    """What earlier fleet checks have judged, with the runs that need no verdict and today's nodes added."""


def slot_of(run: Run) -> Slot:
    return Slot(run.lead_node, run.device.key, run.workload.key)


def read_reports(
    store: Store,
    max_age: timedelta,
    states: Mapping[str, NodeState],
    ordered: Collection[str],
    problems: list[StoreError],
) -> Reports:
    """The runs in `ordered` were made just now, whatever their nodes' clocks say."""
    now, index = datetime.now(UTC), store.run_index()
    arrivals, before = index.arrival_times(), read_judged(store, problems)
    floor = id_floor(now - max_age)
    # A run that is dated long ago but arrived after a recent one is from a node whose clock is behind.
    recent = dropwhile(lambda run_id: run_id < floor, arrivals)
    wanted = {*recent, *ordered, *(arrivals.keys() - before.runs)}
    is_set_aside = _set_aside_by_clears(store, states, problems)
    last_runs = {node: state.last_run for node, state in states.items() if state.last_run} | before.last_runs
    # The node of an imported run is not expected to report here.
    imported = set(store.files.names("imported"))
    runs, settled, read = [], set(), []
    with progress_bar("reading runs") as progress:
        ids = [run_id for run_id in arrivals if run_id in wanted]
        checked = checked_runs(store, [run_id for run_id in ids if run_id < floor])
        for number, run in enumerate(readable_in_threads(store.run, ids, problems), 1):
            progress(number, len(ids))
            read.append(run := _without_bulk(run))
            is_trial = bool(run.dry or run.workload.get("remedies") or run.guard) and not run.device_fault
            if (
                not is_trial
                and run.run not in imported
                and run.rerun_of is None
                and run.guard is None
                and run.workload.get("determinism") != "off"
            ):
                last_runs |= dict.fromkeys(run.nodes, run.run)
            if run.run in ordered or not (is_trial or run.run in checked or is_set_aside(run.lead_node, run.run)):
                runs.append(run)
            else:
                settled.add(run.run)
    index.take_in(read)

    runs.sort(key=lambda run: run.run in ordered)
    unordered = [run.run for run in runs if run.run not in ordered]
    future = {
        each for each in unordered if time_of(each) > min(now.timestamp(), arrivals[each]) + CLOCK_TOLERANCE_SECONDS
    }
    old = {run_id for run_id in unordered if run_id < floor}
    reruns = defaultdict(list)
    for run in runs:
        if run.rerun_of:
            reruns[run.rerun_of].append(run)
    slots = _without_experiments(store, _by_slot([run for run in runs if run.rerun_of is None]), ordered)
    present = {node for own in slots.values() for run in own if run.run not in old for node in run.nodes}
    last_runs = {node: run_id for node, run_id in last_runs.items() if not is_set_aside(node, run_id)}
    stale = {node: run_id for node, run_id in last_runs.items() if node not in present}
    judged = Judged((before.runs & arrivals.keys()) | settled, last_runs, before.sources)
    return Reports(slots, dict(reruns), future, old, stale, judged)


def _without_bulk(run: Run) -> Run:
    """Drop what no verdict needs, since ten thousand runs are held at once."""
    settings = {
        name: value
        for name, value in (run.settings or {}).items()
        if name == "warmup" or (name == "fault" and run.faulted)
    }
    return replace(run, settings=settings, epochs=[])


def _set_aside_by_clears(
    store: Store, states: Mapping[str, NodeState], problems: list[StoreError]
) -> Callable[[str, str], bool]:
    """Return a test of whether a node's run is from before the node was last cleared."""
    clears = {node: state.last_clear for node, state in states.items() if state.last_clear}
    names = {clear.earlier_runs for clear in clears.values() if clear.earlier_runs}
    lists = dict(readable(lambda name: (name, read_set_aside(store, name)), names, problems))

    def is_set_aside(node: str, run_id: str) -> bool:
        if (clear := clears.get(node)) is None:
            return False
        # A clear of the first release has no list.
        return (
            run_id in lists[clear.earlier_runs]
            if clear.earlier_runs in lists
            else run_id < clear.clear or run_id in clear.runs
        )

    return is_set_aside


def _by_slot(runs: list[Run]) -> dict[Slot, list[Run]]:
    """A run that failed early knows neither its device nor a script's ranks, so it goes with the node's other runs."""

    def job(run: Run) -> tuple[str, str]:
        return run.lead_node, run.workload.job_key

    def is_placed(run: Run) -> bool:
        return bool(run.device.uuid or run.device.model or run.device.name == "cpu")

    known = defaultdict(list)
    for run in [] if all(map(is_placed, runs)) else runs:
        if run.device.name:
            known[job(run)].append(run)
    slots = defaultdict(list)
    for run in runs:
        alike = (
            [] if is_placed(run) else [each for each in known[job(run)] if run.device.key in each.device.possible_keys]
        )
        slots[slot_of(max(reversed(alike), key=is_placed, default=run))].append(run)
    return slots


def _without_experiments(store: Store, slots: dict[Slot, list[Run]], ordered: Collection[str]) -> dict[Slot, list[Run]]:
    """Leave out one node's trials with determinism off, such as `audit` makes. They say nothing about the node."""
    nodes = defaultdict(set)
    for slot, runs in slots.items():
        if runs[-1].workload.get("determinism") == "off":
            nodes[slot.workload].add(slot.node)
    trials = {key for key in nodes if len(nodes[key]) == 1 and not move_numbers(store, key)}
    return {slot: runs for slot, runs in slots.items() if slot.workload not in trials or runs[-1].run in ordered}
