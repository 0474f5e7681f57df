"""What a fleet adds to the store: each judgement as one file of checks, and the clears of nodes."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.store import parquet
from trainprint.store.listing import readable
from trainprint.store.records import TIME, Check, Record
from trainprint.store.store import MAX_RECORD_BYTES, Store

MAX_ROWS = 1_000_000
_GROUP_ROWS = 20_000


@dataclass(frozen=True)
class Clear(Record):
    """A person's word that a node was dealt with."""

    clear: str
    cleared: datetime
    node: str
    reason: str
    by: str
    runs: list[str]
    """Those whose `corrupt` no longer stands. They are named, because clocks differ."""

    COLUMNS: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("clear", "node", "reason", "by"), pa.string()),
        "cleared": TIME,
        "runs": pa.list_(pa.string()),
    }


def fleet_path(fleet_id: str) -> str:
    return f"fleets/{fleet_id}.parquet"


def fleet_ids(store: Store) -> list[str]:
    """Oldest first."""
    return store.ids("fleets")


def add_fleet(store: Store, checks: Sequence[Check]) -> None:
    """All rows have the judgement's id as their `check`."""
    table, file = Check.to_table(checks), io.BytesIO()
    with parquet.table_writer(file, table.schema) as writer:
        writer.write_table(table, _GROUP_ROWS)
    if not store.files.create(fleet_path(checks[0].check), file.getvalue()):
        raise StoreError(f"{store.full_path(fleet_path(checks[0].check))} exists already")


def read_fleet(store: Store, fleet_id: str, *, node: str | None = None, verdict: str | None = None) -> list[Check]:
    """One row for each node, device and workload, worst first. `node` is empty in a row that is about the store."""
    table = fleet_table(store, fleet_id)
    try:
        for column, value in (("node", node), ("verdict", verdict)):
            if value is not None:
                table = table.filter(pc.equal(table[column], value))
        return Check.from_table(table)
    except (TypeError, ValueError, RecursionError, pa.ArrowException) as error:
        raise DamagedFileError(f"{store.full_path(fleet_path(fleet_id))} is not a judgement: {error}") from error


def fleet_table(store: Store, fleet_id: str) -> pa.Table:
    path = fleet_path(fleet_id)
    table = parquet.decode_bounded(store.read_bytes(path, MAX_RECORD_BYTES), store.full_path(path), MAX_ROWS)
    if not len(table) or not {"node", "verdict", "run"} <= set(table.column_names):
        raise DamagedFileError(f"{store.full_path(path)} is not a judgement")
    return table


def node_history(store: Store, node: str, problems: list[StoreError]) -> list[Check]:
    """The node's rows in every judgement, oldest first. The checks of `run` and `check` are not among them."""
    judgements = readable(lambda fleet_id: read_fleet(store, fleet_id, node=node), fleet_ids(store), problems)
    return [check for checks in judgements for check in checks]


def add_clear(store: Store, clear: Clear) -> None:
    store.create_record(f"clears/{clear.clear}.parquet", clear)


def read_clears(store: Store, problems: list[StoreError]) -> list[Clear]:
    """Oldest first."""
    files = readable(lambda name: store.read_records(f"clears/{name}.parquet", Clear), store.ids("clears"), problems)
    return [clear for clears in files for clear in clears]
