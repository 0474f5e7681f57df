"""An index of a folder of records, so that a command need not open every file in it.

It is only a cache, and cannot hide a record: the folder's own listing says which files there are, and a file that the
index lacks is read itself. Records never change, so no row goes out of date.

The index is a few files, its *parts*. A writer adds a part that takes in the smaller ones, and then deletes those.
Writers that meet may store a row twice or lose one, which only costs time.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.progress import progress_bar
from trainprint.store import parquet
from trainprint.store.listing import listed, readable_in_threads
from trainprint.store.records import ID_PATTERN, new_id

if TYPE_CHECKING:
    from trainprint.store.store import Store

FOLDER = "index"
MAX_UNINDEXED = 50
"""Up to this many rows are read from their records each time, so a small store has no index."""
_MAX_MERGED_ROWS = 250_000
_BATCH_ROWS = 20_000
_TRIES = 3
Row = tuple[Any, ...]


class _Part(NamedTuple):
    path: str
    rows: int
    files: pa.Array
    """The records that still exist, and that no larger part has."""
    live_rows: int


class Index:
    """The rows for the records that are in `folder` now. Each has at least one, with its id in the column `file`."""

    def __init__(self, store: "Store", folder: str, schema: pa.Schema, columns: Sequence[str] | None = None) -> None:
        self._store, self._home, self._schema = store, f"{FOLDER}/{folder}", schema
        self._columns = list(dict.fromkeys(["file", *(columns or schema.names)]))
        # The parts are read first. A record that they have and the listing lacks is then really gone.
        stored, self._damaged = self._read_parts()
        self.listing = store.files.listing(folder)
        names = pa.array([name for name in self.listing.names if name.isascii()], pa.string())
        names = names.filter(pc.match_substring_regex(names, rf"\A{ID_PATTERN}\.parquet\z"))
        unread = pc.utf8_slice_codeunits(names, 0, -len(".parquet"))
        self._parts, self._tables = [], [to_table([], schema).select(self._columns)]
        for path, table in sorted(stored.items(), key=lambda item: (-len(item[1]), item[0])):
            places = pc.index_in(table["file"], unread)
            live = table.filter(places.is_valid()) if places.null_count else table
            is_covered = _marked(places.drop_null(), len(unread))
            self._parts.append(_Part(path, len(table), unread.filter(is_covered), len(live)))
            self._tables.append(live)
            unread = unread.filter(pc.invert(is_covered))
        self.unread: set[str] = set(unread.to_pylist())
        """The ids of the records that have no rows yet."""

    @property
    def rows(self) -> pa.Table:
        return pa.concat_tables(self._tables)

    def read(self, rows_of: Callable[[str], Iterable[Row]], ids: Iterable[str], problems: list[StoreError]) -> None:
        """Read those of the records that have no rows yet, and store their rows if there are many."""
        wanted = sorted(self.unread.intersection(ids))
        self.unread.difference_update(wanted)
        tables, rows = [], []
        with progress_bar("indexing the store", is_shown=len(wanted) > MAX_UNINDEXED) as progress:
            for count, own in enumerate(readable_in_threads(lambda name: list(rows_of(name)), wanted, problems), 1):
                progress(count, len(wanted))
                rows += own
                if len(rows) >= _BATCH_ROWS:
                    # A long first reading that is interrupted need not start again.
                    tables.append(self._saved(rows))
                    rows = []
        self._tables += [table.select(self._columns) for table in (*tables, self._saved(rows))]

    def _saved(self, rows: list[Row]) -> pa.Table:
        table = to_table(rows, self._schema)
        is_due = len(table) > MAX_UNINDEXED or self._damaged or any(map(_is_mostly_dead, self._parts))
        if is_due and self._store.updates_indexes:
            # A reader may lack the right to write, and another writer may have deleted a part.
            with suppress(StoreError):
                self._add_part(table)
        return table

    def _add_part(self, table: pa.Table) -> None:
        """Take in the parts of a like size, so that a row is rewritten only a few times and there are few parts."""
        tables, kept, spent = [table], [], self._damaged
        for part in sorted(self._parts, key=lambda part: part.live_rows):
            size = sum(map(len, tables))
            if _is_mostly_dead(part) or part.live_rows <= min(2 * size, _MAX_MERGED_ROWS - size):
                with suppress(DamagedFileError):
                    whole = self._read_part(part.path, self._schema.names)
                    tables.append(whole.filter(pc.is_in(whole["file"], part.files)))
                spent = [*spent, part.path]
            else:
                kept.append(part)
        if merged := pa.concat_tables(tables):
            self._store.files.create(path := f"{self._home}/{new_id()}.parquet", parquet.encode(merged))
            kept.append(_Part(path, len(merged), merged["file"].unique(), len(merged)))
        self._parts, self._damaged = kept, []
        for path in spent:
            self._store.files.delete(path)

    def _read_parts(self) -> tuple[dict[str, pa.Table], list[str]]:
        """Return the parts by their paths, and the paths of the damaged ones."""
        tables: dict[str, pa.Table] = {}
        damaged: list[str] = []
        for _ in range(_TRIES):
            paths = [f"{self._home}/{name}.parquet" for name in listed(self._store, self._home, [])]
            tables = {path: tables[path] for path in paths if path in tables}
            damaged = []
            for path in set(paths) - tables.keys():
                try:
                    tables[path] = self._read_part(path, self._columns)
                except DamagedFileError:
                    # A writer may just have replaced it, which the next listing shows.
                    damaged.append(path)
                except StoreError:
                    continue
            if not damaged:
                break
        return tables, damaged

    def _read_part(self, path: str, columns: list[str]) -> pa.Table:
        table = self._store.read_table(path, columns)
        if table.schema != pa.schema(map(self._schema.field, columns)):
            raise DamagedFileError(f"{self._store.full_path(path)} is not a part of this index")
        return table


def to_table(rows: Sequence[Row], schema: pa.Schema) -> pa.Table:
    columns = zip(*rows, strict=True) if rows else [[] for _ in schema]
    return pa.table(
        [pa.array(values, field.type) for values, field in zip(columns, schema, strict=True)], schema=schema
    )


def equals(column: pa.ChunkedArray, text: str) -> pa.ChunkedArray:
    """Compare with a user's text, which is stored with escapes for bytes that are not UTF-8."""
    return pc.equal(column, text.encode(errors="backslashreplace").decode()).fill_null(False)


def _marked(places: pa.ChunkedArray, length: int) -> pa.Array:
    marks = np.zeros(length, bool)
    marks[places.to_numpy()] = True
    return pa.array(marks)


def _is_mostly_dead(part: _Part) -> bool:
    return 2 * part.live_rows <= part.rows
