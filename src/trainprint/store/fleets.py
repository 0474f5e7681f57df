"""What a fleet adds to the store. A judgement is the set of verdicts from one fleet check, kept in one file."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

import pyarrow as pa

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.store import parquet
from trainprint.store.columns import TIME, Record
from trainprint.store.listing import readable
from trainprint.store.records import Check
from trainprint.store.store import MAX_RECORD_BYTES, Store

MAX_ROWS = 1_000_000
_GROUP_ROWS = 1000
"""Small groups let a node's history skip most of each judgement."""


@dataclass(frozen=True)
class Clear(Record):
    """A person's statement that a node was repaired or retired."""

    clear: str
    cleared: datetime
    node: str
    reason: str
    by: str
    runs: list[str]
    """The runs whose `corrupt` no longer stands. They are named, because clocks differ."""
    earlier_runs: str | None = None
    """The name of the run list that holds every run stored before the clear."""
    by_majority: bool = False
    """A fleet check lifted the faults, since most nodes gave the same bits. The node's runs still count."""

    COLUMNS: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("clear", "node", "reason", "by", "earlier_runs"), pa.string()),
        "by_majority": pa.bool_(),
        "cleared": TIME,
        "runs": pa.list_(pa.string()),
    }


def fleet_path(fleet_id: str) -> str:
    return f"fleets/{fleet_id}.parquet"


def fleet_ids(store: Store) -> list[str]:
    """Return the ids of the judgements, oldest first."""
    return store.ids("fleets")


def add_fleet(store: Store, checks: Sequence[Check]) -> None:
    """Store a judgement. All its rows have its id as their `check`."""
    table, file = Check.to_table(checks), io.BytesIO()
    with parquet.table_writer(file, table.schema) as writer:
        writer.write_table(table, _GROUP_ROWS)
    if not store.files.create(fleet_path(checks[0].check), file.getvalue()):
        raise StoreError(f"{store.full_path(fleet_path(checks[0].check))} exists already")


def read_fleet(store: Store, fleet_id: str, *, node: str | None = None) -> list[Check]:
    """Return a row for each node, device and workload, worst first. A row about the store has an empty `node`."""
    if node is None:
        return fleet_rows(store, fleet_id)
    names = fleet_table(store, fleet_id, None, ["node"]).to_pydict().get("node", [])
    return fleet_rows(store, fleet_id, [row for row, name in enumerate(names) if name == node])


def fleet_rows(
    store: Store, fleet_id: str, rows: Sequence[int] | None = None, columns: list[str] | None = None
) -> list[Check]:
    """Return a judgement's verdicts, or those in the sorted `rows`. Fields outside `columns` take their defaults."""
    table, path = fleet_table(store, fleet_id, rows, columns), store.full_path(fleet_path(fleet_id))
    if rows is None and not table:
        raise DamagedFileError(f"{path} is not a judgement")
    try:
        return Check.from_table(table)
    except (TypeError, ValueError, AttributeError, RecursionError, pa.ArrowException) as error:
        raise DamagedFileError(f"{path} is not a judgement: {error}") from error


def fleet_table(
    store: Store, fleet_id: str, rows: Sequence[int] | None = None, columns: list[str] | None = None
) -> pa.Table:
    content = store.read_bytes(path := fleet_path(fleet_id), MAX_RECORD_BYTES)
    return parquet.decode_bounded(content, store.full_path(path), MAX_ROWS, columns, rows)


def add_clear(store: Store, clear: Clear) -> None:
    store.create_record(f"clears/{clear.clear}.parquet", clear)


def read_clears(store: Store, problems: list[StoreError]) -> list[Clear]:
    """Return every clear, oldest first."""
    files = readable(lambda name: store.read_records(f"clears/{name}.parquet", Clear), store.ids("clears"), problems)
    return [clear for clears in files for clear in clears]
