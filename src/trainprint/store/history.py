"""Every move of a workload's baselines, and the way back to any earlier state."""

from dataclasses import replace
from datetime import UTC, datetime

from trainprint.core.errors import DamagedFileError, StoreError, UsageError, did_you_mean
from trainprint.core.node_names import user_name
from trainprint.store.baselines import Baselines, move_numbers, move_path, workload_keys
from trainprint.store.listing import readable
from trainprint.store.records import Baseline
from trainprint.store.references import find_run
from trainprint.store.store import Store

_MIN_KEY_LENGTH = 6


def read_move(store: Store, key: str, number: int) -> Baseline:
    """Return the row that the move itself wrote, and not those that it carried over."""
    rows = store.read_records(move_path(key, number), Baseline)
    return replace(max(reversed(rows), key=lambda row: row.number), extends=None)


def moves(store: Store, key: str, problems: list[StoreError]) -> list[Baseline]:
    """Return the workload's moves, oldest first."""
    return list(readable(lambda number: read_move(store, key, number), move_numbers(store, key), problems))


def find_workloads(store: Store, reference: str | None) -> list[str]:
    """Return the keys that a workload's name, a prefix of its key, or one of its runs stands for, or else all keys."""
    keys = [key for key in workload_keys(store) if move_numbers(store, key)]
    if reference is None:
        return keys
    names = {key: _name(store, key) for key in keys}
    if found := [key for key in keys if names[key] == reference]:
        return found
    if len(reference) >= _MIN_KEY_LENGTH and (found := [key for key in keys if key.startswith(reference)]):
        return found
    if not reference.endswith("latest") and not any(run.startswith(reference or "?") for run in store.ids("runs")):
        hint = did_you_mean(reference, filter(None, names.values()))
        raise UsageError(f"no workload or run is named '{reference}'.{hint} 'trainprint baseline list' lists them.")
    run = find_run(store, reference)
    if run.workload.key not in keys:
        raise UsageError(f"the workload of run {run.run} never had a baseline")
    return [run.workload.key]


def roll_back(store: Store, key: str, reason: str, *, to: int | None = None) -> Baselines:
    """Restore the state after move `to`, as a new move. By default, undo the last move that is still in force."""
    newest = max(move_numbers(store, key), default=0)
    if to is None:
        to = _in_force(store, key, newest) - 1
        if to < 0:
            raise UsageError("the workload has no baseline, so there is nothing to undo. --to N restores move N.")
        if to == 0:
            raise UsageError(
                "this would undo the first move. The workload would have no baseline, and its next run would become "
                "one unchecked. Promote another run, or say --to 0."
            )
    if to >= newest:
        raise UsageError(f"--to must name an earlier move: the newest is {newest}")
    restored = Baselines.at(store, key, to).current
    for baseline in restored:
        store.verify_traces(store.run(baseline.run))
    known = restored or moves(store, key, [])
    if not known:
        raise DamagedFileError(f"every move in {store.full_path(f'baselines/{key}')} is damaged. Promote a run.")
    note = replace(known[-1], action="rollback", reason=reason, moved=datetime.now(UTC), number=newest + 1)
    note = replace(note, restores=to, by=user_name())
    if not Baselines(store, key, newest, []).publish([*restored, note]):
        # Trying again would undo a move that the user has not seen.
        raise StoreError("the baseline moved meanwhile, and nothing was undone. See 'trainprint baseline history'.")
    return Baselines(store, key, newest + 1, restored)


def _in_force(store: Store, key: str, number: int) -> int:
    """Follow rollbacks to the move that they restored, so that a second rollback goes further back."""
    while number:
        move = next(readable(lambda each: read_move(store, key, each), [number], []), None)
        if move is None or move.restores is None or not 0 <= move.restores < number:
            break
        number = move.restores
    return number


def _name(store: Store, key: str) -> str | None:
    newest_first = readable(lambda number: read_move(store, key, number), reversed(move_numbers(store, key)), [])
    return next((move.name for move in newest_first), None)
