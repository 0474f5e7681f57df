"""Lists of the runs that a fleet check has judged, or that a clear has set aside.

Runs are listed by id, because a comparison of times would let a node's wrong clock hide a run.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from trainprint.core.errors import StoreError
from trainprint.store import parquet
from trainprint.store.fleets import fleet_path
from trainprint.store.listing import listed, readable
from trainprint.store.records import new_id
from trainprint.store.store import Store

_SCHEMA = pa.schema([("run", pa.string()), ("node", pa.string())])


@dataclass(frozen=True)
class Judged:
    runs: set[str]
    last_runs: dict[str, str]
    """The newest run of every node that a fleet check has heard from. It outlives the run itself."""
    sources: list[str]
    """The files that this was read from."""


def read_judged(store: Store, problems: list[StoreError]) -> Judged:
    judged = Judged(set(), {}, [f"judged/{name}.parquet" for name in store.ids("judged")])
    damage: list[StoreError] = []
    for table in readable(store.read_table, judged.sources, damage):
        judged.runs.update(table["run"].to_pylist())
        for row in table.drop_null().to_pylist():
            judged.last_runs[row["node"]] = max(row["run"], judged.last_runs.get(row["node"], ""))
    # Another fleet check may just have replaced a file.
    if damage and all(map(store.files.exists, judged.sources)):
        problems += damage
    if not judged.sources and (fleets := listed(store, "fleets", [])):
        # The first release kept no list. It had judged the runs that were both made and stored before its last check.
        checked = next(each.modified for each in store.files.walk("fleets") if each.path == fleet_path(fleets[-1]))
        judged.runs.update(run for run, stored in store.arrivals().items() if run < fleets[-1] and stored <= checked)
    return judged


def write_judged(store: Store, judged: Judged) -> None:
    """Store the list in place of those that it was read from."""
    _write(store, f"judged/{new_id()}.parquet", judged.runs, judged.last_runs)
    for path in judged.sources:
        with suppress(StoreError):
            store.files.delete(path)


def write_set_aside(store: Store, runs: Collection[str]) -> str:
    """Store the runs that a clear sets aside, and return the list's name."""
    _write(store, f"set-aside/{(name := new_id())}.parquet", runs, {})
    return name


def read_set_aside(store: Store, name: str) -> set[str]:
    return set(store.read_table(f"set-aside/{name}.parquet")["run"].to_pylist())


def _write(store: Store, path: str, runs: Collection[str], last_runs: Mapping[str, str]) -> None:
    columns = [[*sorted(runs), *last_runs.values()], [*(None for _ in runs), *last_runs]]
    store.files.create(path, parquet.encode(pa.table(columns, schema=_SCHEMA)))
