"""Keeps each node's state in the store as verdicts and clears are given, and reads it back without the history."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.verdict import Next
from trainprint.store.fleets import Clear
from trainprint.store.records import Check
from trainprint.store.saved_states import ALL_NODES, SavedState, folder_of, read_states, state_files, write_states
from trainprint.store.store import Store
from trainprint.verdicts.state import NodeState, accused_state, merged, node_states, states_after

# A node that fails every hour for a year must not make its state slow to read.
_MAX_FAULTS, _MAX_LATEST = 100, 1000


def present_state(store: Store, node: str, problems: list[StoreError]) -> NodeState:
    """Return the node's state. Only a store whose saved states are absent or damaged has its history read."""
    try:
        of_all, files = read_states(store, ALL_NODES, [node])
        if files:
            return merged(map(_restored, [*of_all, *read_states(store, folder_of(node), [node])[0]]))
    except DamagedFileError:
        pass
    return node_states(store, problems, node=node).get(node, NodeState())


def saved_states(store: Store, nodes: Collection[str]) -> dict[str, NodeState]:
    """Return what is saved of these nodes, which outlasts the verdicts' own files. Damaged files are passed over."""
    found = defaultdict(list)
    for folder in (ALL_NODES, *map(folder_of, nodes)):
        for state in (_read(store, folder, set(nodes) if folder == ALL_NODES else None) or ([], []))[0]:
            found[state.node].append(_restored(state))
    return {node: merged(states) for node, states in found.items()}


def save_check(store: Store, check: Check) -> None:
    """Add a verdict that has just been stored."""
    if len(state_files(store, ALL_NODES)) != 1:
        _update(store, ALL_NODES, [])
    for node, state in states_after(store, [check], []).items():
        # An older release stores its faults without saving any state.
        _update(store, folder_of(node), [{node: state}, {node: accused_state(store, node, [])}], node)


def save_judgement(
    store: Store, before: Mapping[str, NodeState], checks: Sequence[Check], clears: Sequence[Clear]
) -> None:
    """Add the verdicts and clears that a fleet command has just stored, to the states that it read from the history."""
    _update(store, ALL_NODES, [before, states_after(store, checks, clears)])


def _update(store: Store, folder: str, news: Iterable[Mapping[str, NodeState]], node: str | None = None) -> None:
    found = defaultdict(list)
    saved, files = _read(store, folder, None) or ([], None)
    for state in saved:
        found[state.node].append(_restored(state))
    if files is None or (folder == ALL_NODES and not files):
        files = state_files(store, folder) if files is None else []
        problems: list[StoreError] = []
        news = [node_states(store, problems, node=node), *news]
        if problems:
            # What cannot be read may hide a fault, and `health` must go on saying so.
            return
    for states in news:
        for name, known in states.items():
            found[name].append(known)
    write_states(store, folder, [_saved(name, merged(states)) for name, states in found.items() if name], files)


def _read(store: Store, folder: str, nodes: Collection[str] | None) -> tuple[list[SavedState], list[str]] | None:
    try:
        return read_states(store, folder, nodes)
    except DamagedFileError:
        return None


def _saved(node: str, state: NodeState) -> SavedState:
    faults = sorted(state.open_faults.values(), key=lambda check: (check.next is Next.DRAIN, check.check))
    latest = sorted(state.latest.values(), key=lambda check: check.check)
    checks = [*faults[-_MAX_FAULTS:], *latest[-_MAX_LATEST:]]
    return SavedState(node, checks, state.last_clear, sorted(state.cleared_runs))


def _restored(saved: SavedState) -> NodeState:
    state = NodeState(last_clear=saved.last_clear, cleared_runs=set(saved.cleared_runs))
    for check in saved.checks:
        state.add(check)
    return state
