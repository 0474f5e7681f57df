"""An index of the stored verdicts, so that a single `run` or `check` need not read them all.

It is only a cache. A file of verdicts never changes, and one that the index does not list yet is read itself.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from trainprint.core.errors import StoreError
from trainprint.core.verdict import Verdict
from trainprint.store import parquet
from trainprint.store.fleets import fleet_rows, fleet_table
from trainprint.store.listing import listed, readable, readable_in_threads
from trainprint.store.records import Record, new_id
from trainprint.store.store import Store

FOLDER = "index"
MAX_UNINDEXED = 50
_PASSES = (Verdict.BASELINED, Verdict.MATCH)


@dataclass(frozen=True)
class Indexed(Record):
    """What one file in `checks/` or `fleets/` says."""

    folder: str
    check: str
    accused: list[str]
    """The nodes that its `corrupt` verdicts name."""
    baselines: list[str]
    """The runs that its `baselined` and `match` verdicts name as the baseline."""

    COLUMNS: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("folder", "check"), pa.string()),
        **dict.fromkeys(("accused", "baselines"), pa.list_(pa.string())),
    }


def read_index(store: Store, problems: list[StoreError], *, may_update: bool) -> list[Indexed]:
    """Return an entry for each readable file of verdicts."""
    sources = [f"{FOLDER}/{name}.parquet" for name in listed(store, FOLDER, [])]
    tables = readable(store.read_table, sources[-1:], [])
    known = {(entry.folder, entry.check): entry for table in tables for entry in Indexed.from_table(table)}
    files = [(folder, name) for folder in ("checks", "fleets") for name in listed(store, folder, problems)]
    unknown = [file for file in files if file not in known]
    added = list(readable_in_threads(lambda file: _read_entry(store, *file), unknown, problems))
    entries = [*(known[file] for file in files if file in known), *added]
    if may_update and len(added) > MAX_UNINDEXED:
        with suppress(StoreError):
            store.files.create(f"{FOLDER}/{new_id()}.parquet", parquet.encode(Indexed.to_table(entries)))
            for path in sources:
                store.files.delete(path)
    return entries


def _read_entry(store: Store, folder: str, name: str) -> Indexed:
    if folder == "checks":
        checks = [store.check(name)]
    else:
        # Building every row of a large fleet would be slow, so one row stands for all that say the same.
        table = fleet_table(store, name)
        verdicts, baselines = (table[column].to_pylist() for column in ("verdict", "baseline"))
        distinct = {pair: row for row, pair in enumerate(zip(verdicts, baselines, strict=True))}
        corrupt = [row for row, verdict in enumerate(verdicts) if verdict == Verdict.CORRUPT]
        checks = fleet_rows(store, name, table, [*distinct.values(), *corrupt])
    faults = [check for check in checks if check.verdict is Verdict.CORRUPT]
    # The first release joined several suspects with commas.
    accused = {node for check in faults for node in (*check.suspects, *check.node.split(","))}
    trusted = {check.baseline for check in checks if check.baseline and check.verdict in _PASSES}
    return Indexed(folder, name, sorted(accused), sorted(trusted))
