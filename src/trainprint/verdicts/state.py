"""The present state of each node: what the stored verdicts and clears mean today."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainprint.core.errors import StoreError
from trainprint.core.node_names import is_node_name
from trainprint.core.verdict import Next, Verdict, worst
from trainprint.store.check_index import read_index
from trainprint.store.fleets import Clear, fleet_rows, fleet_table, read_clears
from trainprint.store.listing import listed, readable, readable_in_threads
from trainprint.store.records import Check
from trainprint.store.store import Store


@dataclass
class NodeState:
    open_faults: dict[str, Check] = field(default_factory=dict)
    """The `corrupt` verdicts that still stand, by the id of their run."""
    latest: dict[tuple[str, str | None], Check] = field(default_factory=dict)
    """The newest verdict on each workload and device since the node was last cleared."""
    last_clear: Clear | None = None
    checked_runs: set[str] = field(default_factory=set)
    """The runs that have had a verdict of their own, outside any fleet check."""
    cleared_runs: set[str] = field(default_factory=set)
    last_run: str | None = None
    """The node's newest run in any fleet check."""

    @property
    def present(self) -> Check | None:
        """The verdict that describes the node now. It is None if there has been none since the node was cleared."""
        checks = [*self.open_faults.values(), *self.latest.values()]
        return worst(checks) if checks else None


FaultsOf = Callable[[str], Mapping[str, Check]]
"""Takes a node, and returns its open faults."""


def node_states(store: Store, problems: list[StoreError], *, node: str | None = None) -> dict[str, NodeState]:
    """Return the state of every node that has had a verdict, or only that of `node`."""
    return _states(store, listed(store, "checks", problems), listed(store, "fleets", problems), problems, node)


def open_faults_of(store: Store, node: str, problems: list[StoreError]) -> dict[str, Check]:
    """Return one node's open faults. Only the files that hold a `corrupt` verdict on it are read."""
    accusing = [entry for entry in read_index(store, problems, may_update=True) if node in entry.accused]
    checks, fleets = (sorted(each.check for each in accusing if each.folder == name) for name in ("checks", "fleets"))
    return _states(store, checks, fleets, problems, node).get(node, NodeState()).open_faults if accusing else {}


def _states(
    store: Store, check_ids: Sequence[str], fleet_ids: Sequence[str], problems: list[StoreError], node: str | None
) -> dict[str, NodeState]:
    states: dict[str, NodeState] = {}
    for clear in read_clears(store, problems):
        state = states.setdefault(clear.node, NodeState())
        if not clear.by_majority:
            state.last_clear = clear
        state.cleared_runs.update(clear.runs)
    alone = list(readable_in_threads(store.check, check_ids, problems))
    in_fleets = list(_fleet_checks(store, fleet_ids, problems, node))
    for check in sorted([*alone, *in_fleets], key=lambda check: check.check):
        for name, own in _by_node(store, check, node):
            _apply(states.setdefault(name, NodeState()), own)
    for check in alone:
        states.setdefault(check.node, NodeState()).checked_runs.update(filter(None, (check.run, check.rerun)))
    for check in in_fleets:
        if check.node in states and check.run:
            states[check.node].last_run = max(check.run, states[check.node].last_run or "")
    return {name: state for name, state in states.items() if node in (None, name)}


def _by_node(store: Store, check: Check, wanted: str | None) -> Iterator[tuple[str, Check]]:
    """Yield the check for each node that it says something about. A drill says nothing about any."""
    if check.drill or not check.node:
        return
    if check.verdict is not Verdict.CORRUPT or check.suspects:
        nodes = check.suspects if check.verdict is Verdict.CORRUPT else [check.node]
        yield from ((node, check if node == check.node else replace(check, node=node)) for node in nodes)
        return
    # The first release marked no drills, and joined several suspects with commas.
    nodes = check.node.split(",")
    run = next(readable(store.run, filter(None, [check.run]), []), None) if wanted in (None, *nodes) else None
    if not (run and run.is_drill(check.divergence)):
        action = check.next if is_node_name(check.node) else Next.REVIEW
        yield from ((node, replace(check, node=node, suspects=nodes, next=action)) for node in nodes)


def _apply(state: NodeState, check: Check) -> None:
    if check.verdict is Verdict.CORRUPT and check.run:
        known = state.open_faults.get(check.run)
        # A verdict that had a rerun to go by says more than a later one that had none.
        if check.run not in state.cleared_runs and (known is None or check.recurrence or not known.recurrence):
            state.open_faults[check.run] = check
    elif state.last_clear is None or check.check > state.last_clear.clear:
        # A row that only said that the node was silent has no workload, and any later verdict ends it.
        state.latest.pop(("", None), None)
        # So does a verdict on a run that failed before it knew its device.
        for key in [
            key for key, old in state.latest.items() if key[0] == check.name and old.device.may_be(check.device)
        ]:
            del state.latest[key]
        state.latest[check.name, check.device.key] = check


def _fleet_checks(
    store: Store, fleet_ids: Sequence[str], problems: list[StoreError], node: str | None
) -> Iterator[Check]:
    """Yield every `corrupt` row, and the newest row on each node, workload and device. Building all would be slow."""
    seen: set[tuple[str, ...]] = set()

    def news_in(fleet_id: str) -> list[Check]:
        table = fleet_table(store, fleet_id)
        keys = list(zip(*(table[name].to_pylist() for name in ("node", "name", "device", "verdict")), strict=True))
        rows = [
            row
            for row, key in enumerate(keys)
            if node in (None, key[0]) and (key[3] == Verdict.CORRUPT or key[:3] not in seen)
        ]
        seen.update(key[:3] for key in keys)
        return fleet_rows(store, fleet_id, table, rows)

    for checks in readable(news_in, reversed(fleet_ids), problems):
        yield from checks
