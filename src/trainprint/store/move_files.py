"""The file of one move. It holds the workload's baselines after the move, or with many platforms only what changed.

A file of changes extends the move whose number is its own without the lowest set bit: 13 extends 12, which extends 8,
which is whole. So a state takes few files to read, and each baseline is written only a few times.
"""

from collections.abc import Sequence
from dataclasses import replace

from trainprint.core.errors import DamagedFileError
from trainprint.core.workload_spec import key_of
from trainprint.store import parquet
from trainprint.store.records import Baseline
from trainprint.store.store import Store

MAX_WHOLE_PLATFORMS = 64


def move_path(key: str, number: int) -> str:
    return f"baselines/{key}/{number:06}.parquet"


def read_state(store: Store, key: str, number: int) -> list[Baseline]:
    """Return every row that applies after a move. A rollback's own note is among them."""
    rows = store.read_records(path := move_path(key, number), Baseline)
    if (extends := rows[0].extends) is None:
        return rows
    earlier = _baselines_after(store, key, _parent(number)) if _parent(number) else []
    if not isinstance(extends, dict) or extends.get("state") != _name_of(earlier):
        raise DamagedFileError(f"{store.full_path(path)} is damaged: it follows another move {_parent(number)}")
    dropped = set(extends["dropped"])
    kept = [row for place, row in enumerate(earlier) if place not in dropped]
    return [*kept, replace(rows[0], extends=None), *rows[1:]]


def encode_move(store: Store, key: str, number: int, state: Sequence[Baseline]) -> bytes:
    if len(state) <= MAX_WHOLE_PLATFORMS or not _parent(number):
        return encode_whole(state)
    try:
        earlier = _baselines_after(store, key, _parent(number))
    except DamagedFileError:
        return encode_whole(state)
    before, after = ({row.number: row for row in rows} for rows in (earlier, state))
    first, *others = (row for row in state if before.get(row.number) != row)
    dropped = [place for place, row in enumerate(earlier) if after.get(row.number) != row]
    first = replace(first, extends={"state": _name_of(earlier), "dropped": dropped})
    # An earlier release would take these rows for all that there are. The format makes it refuse them.
    return parquet.encode(Baseline.to_table([first, *others]), version=Baseline.NEWEST_FORMAT)


def encode_whole(state: Sequence[Baseline]) -> bytes:
    return parquet.encode(Baseline.to_table(state))


def _parent(number: int) -> int:
    return number & (number - 1)


def _baselines_after(store: Store, key: str, number: int) -> list[Baseline]:
    return [row for row in read_state(store, key, number) if row.action != "rollback"]


def _name_of(state: Sequence[Baseline]) -> str:
    """A lost move's number can be used again, and the moves that extended the lost one must not apply to the new."""
    return key_of({"rows": [(row.number, row.run, row.provisional, row.moved.timestamp()) for row in state]})
