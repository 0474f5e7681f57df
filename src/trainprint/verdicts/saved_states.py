"""Keeps each node's state in the store as verdicts and clears are given, and reads it back without the history."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.verdict import Next
from trainprint.store.files import Entry
from trainprint.store.fleets import Clear
from trainprint.store.listing import listed
from trainprint.store.records import Check
from trainprint.store.saved_states import ALL_NODES, SavedState, folder_of, read_states, state_files, write_states
from trainprint.store.store import Store
from trainprint.verdicts.state import NodeState, accused_state, merged, node_states, states_after

# A node that fails every hour for a year must not make its state slow to read.
_MAX_FAULTS, _MAX_LATEST = 100, 1000
_STATE_FOLDER = re.compile(r"states/(all|[0-9a-f]{24})")


def present_state(store: Store, node: str, problems: list[StoreError]) -> NodeState:
    """Return the node's state. Only a store whose saved states are absent or damaged has its history read."""
    try:
        of_all, files = read_states(store, ALL_NODES, [node])
        if files:
            return merged(map(_restored, [*of_all, *read_states(store, folder_of(node), [node])[0]]))
    except DamagedFileError:
        pass
    return node_states(store, problems, node=node).get(node, NodeState())


class PresentStates:
    """Gives the `present_state` of every node, again and again. It reads only the folders that have changed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders: dict[str, tuple[list[Entry], dict[str, NodeState] | None]] = {}
        self._history: tuple[list[list[str]], dict[str, NodeState]] = ([], {})

    def read(self, problems: list[StoreError]) -> dict[str, NodeState]:
        root = ALL_NODES.partition("/")[0]
        # A walk can miss a file that is being replaced, so a folder that seems empty is read all the same.
        entries: dict[str, list[Entry]] = {f"{root}/{name}": [] for name in self._store.files.names(root)}
        for entry in self._store.files.walk(root):
            entries.setdefault(entry.path.rpartition("/")[0], []).append(entry)
        entries = {folder: files for folder, files in entries.items() if _STATE_FOLDER.fullmatch(folder)}
        self._folders = {folder: (files, self._states_in(folder, files)) for folder, files in entries.items()}
        own = {folder: states for folder, (_, states) in self._folders.items()}
        if not (of_all := own.pop(ALL_NODES, None)):
            return self._from_history(problems)
        found = dict(of_all)
        for node, state in (pair for states in own.values() for pair in (states or {}).items()):
            found[node] = merged([of_all[node], state]) if node in of_all else state
        if damaged := {folder for folder, states in own.items() if states is None}:
            history = self._from_history(problems)
            found |= {node: history.get(node, NodeState()) for node in found | history if folder_of(node) in damaged}
        return found

    def _states_in(self, folder: str, files: list[Entry]) -> dict[str, NodeState] | None:
        """Return None if the folder is damaged."""
        known_files, known = self._folders.get(folder, ([], None))
        if known and files and known_files == files:
            return known
        if (saved := _read(self._store, folder, None)) is None:
            return None
        found = defaultdict(list)
        for state in saved[0]:
            found[state.node].append(_restored(state))
        return {node: merged(states) for node, states in found.items()}

    def _from_history(self, problems: list[StoreError]) -> dict[str, NodeState]:
        files = [listed(self._store, folder, []) for folder in ("checks", "fleets", "clears")]
        if files == self._history[0]:
            return self._history[1]
        damage: list[StoreError] = []
        states = node_states(self._store, damage)
        problems += damage
        self._history = ([] if damage else files, states)
        return states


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
    # A judgement has a row without a node for each file that could not be read.
    is_whole = bool(checks) and all(check.node for check in checks)
    _update(store, ALL_NODES, [before, states_after(store, checks, clears)], is_whole=is_whole)


def _update(
    store: Store,
    folder: str,
    news: Iterable[Mapping[str, NodeState]],
    node: str | None = None,
    *,
    is_whole: bool = False,
) -> None:
    """Merge `news` into the folder. `is_whole` says that they hold all that the history does."""
    found = defaultdict(list)
    saved, files = _read(store, folder, None) or ([], None)
    for state in saved:
        found[state.node].append(_restored(state))
    if files is None or (folder == ALL_NODES and not files):
        files = state_files(store, folder) if files is None else []
        problems: list[StoreError] = []
        news = news if is_whole else [node_states(store, problems, node=node), *news]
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
