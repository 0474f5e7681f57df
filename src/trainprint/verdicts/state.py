"""The present state of each node: what the stored verdicts and clears mean today."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.core.errors import StoreError
from trainprint.core.node_names import is_node_name
from trainprint.core.verdict import Next, Verdict, severity
from trainprint.store import check_index
from trainprint.store.fleets import Clear, read_clears
from trainprint.store.index import equals
from trainprint.store.listing import readable
from trainprint.store.records import Check
from trainprint.store.store import Store

CLOCK_TOLERANCE_SECONDS = 600
"""A run that is dated further ahead than this cannot pass its node."""
Slot = tuple[str, str | None, str | None]
"""The name and the key of a workload, and the key of a device."""


@dataclass
class NodeState:
    open_faults: dict[str, Check] = field(default_factory=dict)
    """The `corrupt` verdicts that still stand, by the id of their run."""
    latest: dict[Slot, Check] = field(default_factory=dict)
    """The newest verdict on each workload and device since the node was last cleared."""
    last_clear: Clear | None = None
    cleared_runs: set[str] = field(default_factory=set)
    last_run: str | None = None
    """The node's newest run in any fleet check."""

    @property
    def present(self) -> Check | None:
        """The verdict that describes the node now. It is None if there has been none since the node was cleared."""
        checks = [*self.open_faults.values(), *self.latest.values()]
        return min(checks, key=_urgency, default=None)

    def add(self, check: Check) -> None:
        """Take in a verdict that is no older than those before it."""
        if check.verdict is Verdict.CORRUPT and check.run:
            known = self.open_faults.get(check.run)
            # A verdict that had a rerun to go by says more than a later one that had none.
            if check.run not in self.cleared_runs and (known is None or check.recurrence or not known.recurrence):
                self.open_faults[check.run] = check
        elif self.last_clear is None or check.check > self.last_clear.clear:
            slot = check.name, check.workload_key, check.device.key
            if slot not in self.latest or _replaces(check, self.latest[slot]):
                has_others = len(self.latest) > (slot in self.latest)
                for vaguer in _vaguer_slots(check) & self.latest.keys() if has_others else ():
                    if self.latest[vaguer].check < check.check:
                        del self.latest[vaguer]
                self.latest[slot] = check

    def lift(self, clear: Clear) -> None:
        """Take in a clear, before any verdict."""
        if not clear.by_majority:
            self.last_clear = clear
        self.cleared_runs.update(clear.runs)


def _urgency(check: Check) -> tuple[bool, tuple[int, int]]:
    """Sort the worst verdict first. One that only needs review must not hide one that drains."""
    return check.next is not Next.DRAIN, severity(check)


def _replaces(check: Check, old: Check) -> bool:
    """Tell whether a verdict takes the place of another on the same workload and device."""
    is_on_an_earlier_run = bool(check.run and old.run and check.run < old.run < check.check)
    return _urgency(check) <= _urgency(old) if check.check == old.check or is_on_an_earlier_run else True


def _vaguer_slots(check: Check) -> set[Slot]:
    """Return where a verdict on the same thing is, if it knew less: that of a silent node, or of an early crash."""
    return set(itertools.product(("", check.name), (None, check.workload_key), check.device.possible_keys))


def merged(states: Iterable[NodeState]) -> NodeState:
    """Join what several sources know of one node."""
    sources = list(states)
    state = NodeState(cleared_runs={run_id for each in sources for run_id in each.cleared_runs})
    clears = [each.last_clear for each in sources if each.last_clear]
    state.last_clear = max(clears, key=lambda clear: clear.clear, default=None)
    checks = (check for each in sources for check in (*each.open_faults.values(), *each.latest.values()))
    for check in sorted(checks, key=lambda check: check.check):
        state.add(check)
    return state


FaultsOf = Callable[[str], Mapping[str, Check]]
"""Takes a node, and returns its open faults."""


def node_states(store: Store, problems: list[StoreError], *, node: str | None = None) -> dict[str, NodeState]:
    """Return the state of every node that has had a verdict, or only that of `node`."""
    return _states(store, problems, node, with_latest=True)


def standing_faults(store: Store, problems: list[StoreError]) -> dict[str, NodeState]:
    """Return the states of all nodes without their `latest`, which would take a verdict's reading for each device."""
    return _states(store, problems, None, with_latest=False)


def open_faults_of(store: Store, node: str, problems: list[StoreError]) -> dict[str, Check]:
    return accused_state(store, node, problems).open_faults


def accused_state(store: Store, node: str, problems: list[StoreError]) -> NodeState:
    """Return one node's open faults and clears. Only the files that hold a `corrupt` verdict on it are read."""
    rows = check_index.read_index(store, ["node", "slot", "is_fault", "run"], problems)
    if not (rows := rows.filter(pc.and_(rows["is_fault"], equals(rows["node"], node)))):
        return NodeState()
    state = _states_from(store, check_index.newest_in_slots(rows), problems, node).get(node, NodeState())
    return replace(state, latest={})


def states_after(
    store: Store, checks: Iterable[Check], clears: Iterable[Clear], node: str | None = None
) -> dict[str, NodeState]:
    """Return the states that these verdicts and clears give, of every node or at least of `node`."""
    states: dict[str, NodeState] = {}
    for clear in clears:
        states.setdefault(clear.node, NodeState()).lift(clear)
    for check in sorted(checks, key=lambda check: check.check):
        for name, own in _by_node(store, check, node):
            states.setdefault(name, NodeState()).add(own)
    return states


def _states(store: Store, problems: list[StoreError], node: str | None, *, with_latest: bool) -> dict[str, NodeState]:
    rows = check_index.read_index(store, ["node", "is_own", "slot", "is_fault", "run"], problems)
    if node is not None:
        rows = rows.filter(equals(rows["node"], node))
    newest = check_index.newest_in_slots(rows)
    states = _states_from(store, newest if with_latest else newest.filter(newest["is_fault"]), problems, node)
    for row in newest.filter(newest["is_own"]).select(["row", "node", "run", "is_fault"]).to_pylist():
        # A fault may be filed under a name that is no node's, such as the first release's `a,b`.
        if row["node"] in states or (row["node"] and not row["is_fault"]):
            state = states.setdefault(row["node"], NodeState())
            if row["run"] and row["row"] is not None:
                state.last_run = max(row["run"], state.last_run or "")
    return {name: state for name, state in states.items() if node in (None, name)}


def _states_from(store: Store, rows: pa.Table, problems: list[StoreError], node: str | None) -> dict[str, NodeState]:
    """Read the verdicts of these rows of the index. A fault that was cleared is passed over."""
    clears = read_clears(store, problems)
    lifted = {(clear.node, run_id) for clear in clears for run_id in clear.runs}
    keys = zip(*(rows[name].to_pylist() for name in ("is_fault", "node", "run")), strict=True)
    counts = [not (is_fault and (name, run_id) in lifted) for is_fault, name, run_id in keys]
    checks = check_index.read_checks(store, rows.filter(pa.array(counts, pa.bool_())), problems)
    return states_after(store, checks, clears, node)


def _by_node(store: Store, check: Check, wanted: str | None) -> Iterator[tuple[str, Check]]:
    """Yield the check for each node that it says something about. A drill says nothing about any."""
    if check.drill or not check.node:
        return
    if check.verdict is not Verdict.CORRUPT or check.suspects:
        nodes = check.suspects if check.verdict is Verdict.CORRUPT else check.hosts or [check.node]
        yield from ((node, check if node == check.node else replace(check, node=node)) for node in nodes)
        return
    # The first release marked no drills, and joined several suspects with commas.
    nodes = check.node.split(",")
    run = next(readable(store.run, filter(None, [check.run]), []), None) if wanted in (None, *nodes) else None
    if not (run and run.is_drill(check.divergence)):
        action = check.next if is_node_name(check.node) else Next.REVIEW
        yield from ((node, replace(check, node=node, suspects=nodes, next=action)) for node in nodes)
