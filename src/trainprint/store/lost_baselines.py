"""Notices that a workload's newest move is gone. An older baseline would apply again, or any run would become one."""

from trainprint.core.errors import LostBaselineError
from trainprint.store.baselines import RECEIPTS, move_numbers, move_path, receipt_numbers
from trainprint.store.check_index import read_index
from trainprint.store.listing import readable
from trainprint.store.store import Store


def require_newest_move(store: Store, key: str, known_number: int) -> None:
    """Raise if the workload had a later move than `known_number`, and that move is missing."""
    number = max(receipt_numbers(store, key), default=0)
    if not number and not known_number and key in _passed_workloads(store):
        number = 1
    # Another writer may have moved the baseline just now.
    if number > known_number and not store.files.exists(path := move_path(key, number)):
        raise LostBaselineError(describe_loss(store, path))


def lost_moves(store: Store) -> list[str]:
    """Return the path of each workload's newest move that is missing."""
    newest = {
        key: max(receipt_numbers(store, key), default=1)
        for key in (*store.files.names(RECEIPTS), *_passed_workloads(store))
    }
    return sorted(
        move_path(key, number) for key, number in newest.items() if number > max(move_numbers(store, key), default=0)
    )


def describe_loss(store: Store, path: str) -> str:
    return (
        f"{store.full_path(path)} is missing, so a baseline was lost. Restore it, import an archive of it, or name a "
        "trusted run with 'trainprint baseline promote'"
    )


def _passed_workloads(store: Store) -> set[str]:
    """Return the workloads that a stored verdict has passed. The first release wrote no receipts."""
    rows = read_index(store, ["is_pass", "baseline"], [])
    runs = rows["baseline"].filter(rows["is_pass"]).drop_null().unique().to_pylist()
    return {run.workload.key for run in readable(store.run, runs, [])}
