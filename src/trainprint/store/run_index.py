"""The order of the stored runs, and a summary of each, without opening their files."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.store.index import Index, Row, equals, to_table
from trainprint.store.listing import readable
from trainprint.store.records import Run, time_of
from trainprint.store.snapshots import STILL_RUNNING

if TYPE_CHECKING:
    from trainprint.store.store import Store

_BURST_GAP_SECONDS = 1
_FIRST_LOOK = 50
_TIMES = pa.schema({"file": pa.string(), "made": pa.float64(), "arrived": pa.float64()})
_NAMES = pa.list_(pa.field("element", pa.string()))
_SUMMARY = {
    **dict.fromkeys(("name", "node", "started", "status", "fingerprint", "rerun_of", "workload_key"), pa.string()),
    "last_step": pa.int64(),
    **dict.fromkeys(("faulted", "dry", "nonfinite", "is_running"), pa.bool_()),
    "nodes": _NAMES,
    "shared": _NAMES,
}
SCHEMA = pa.schema([*_TIMES, *_SUMMARY.items()])
Filter = Callable[[pa.Table], pa.ChunkedArray]


def _summary(run: Run) -> Row:
    shared = {name for rank in run.ranks for name in (*rank.traces, rank.rng, rank.step_settings) if name}
    return (
        *(run.name, run.node, run.started.isoformat(), run.status, run.fingerprint, run.rerun_of, run.workload.key),
        *(run.last_step, run.faulted, run.dry, run.nonfinite, run.error == STILL_RUNNING),
        [node.encode(errors="backslashreplace") for node in dict.fromkeys([run.lead_node, *run.nodes])],
        sorted(shared),
    )


class RunIndex:
    """The runs that are in the store now. Its tables have the run's id in `file`, and the `columns` of `SCHEMA`."""

    def __init__(self, store: "Store", columns: Sequence[str] = ()) -> None:
        self._store = store
        # Listed first, so that a run which ends meanwhile is in one of the two listings.
        self._unfinished = store.unfinished_runs()
        self._index = Index(store, "runs", SCHEMA, [*_TIMES.names, *columns])
        self._unindexed = set(self._index.unread)

    def arrivals(self) -> pa.Table:
        """Return the time at which each run reached the store, oldest first. No node's own clock decides the order.

        Runs that arrived in quick succession are ordered by when they were made, so a copied store keeps its order.
        """
        return _in_order(self._with_unread(self._index.rows.select(_TIMES.names), _TIMES), self._store)

    def arrival_times(self) -> dict[str, float]:
        table = self.arrivals()
        return dict(zip(table["file"].to_pylist(), table["arrived"].to_pylist(), strict=True))

    def summaries(self, problems: list[StoreError], ids: Iterable[str] | None = None) -> pa.Table:
        """Return a row for each readable run, in no order. With `ids`, the other runs may be left out."""
        self._index.read(self._rows_of, self._index.unread if ids is None else ids, problems)
        return self._index.rows

    def take_in(self, runs: Iterable[Run]) -> None:
        """Index runs that the caller has read anyway."""
        known = {run.run: run for run in runs}
        self._index.read(lambda run_id: self._rows_for(known[run_id]), known, [])

    def newest(self, count: int | None, where: Filter, problems: list[StoreError]) -> pa.Table:
        """Return the last `count` runs that `where` chooses, or all, oldest first. An unfinished one is where it began.

        An unreadable run is offered to `where` too, with a null in each column of its summary.
        """
        if count is not None and len(self._index.unread) > count + _FIRST_LOOK:
            # In a store without an index, the newest few runs should not cost the reading of all.
            last = self.arrivals()["file"][-count - _FIRST_LOOK :]
            self.summaries(problems, last.to_pylist())
            found = self._all([])
            found = found.slice(pc.index(found["file"], last[0]).as_py())
            if len(found := found.filter(where(found))) >= count:
                return found.slice(len(found) - count)
        self.summaries(problems)
        found = self._all(problems)
        found = found.filter(where(found))
        return found if count is None else found.slice(max(0, len(found) - count))

    def latest(self, name: str | None) -> str:
        """Return the id of the newest run, or the newest of that name. A rerun is never the latest."""

        def where(rows: pa.Table) -> pa.ChunkedArray:
            is_named = rows["name"].is_valid() if name is None else equals(rows["name"], name)
            # Passing over an unreadable run would hand out an older one as the latest.
            return pc.or_(pc.and_(is_named, rows["rerun_of"].is_null()), rows["name"].is_null())

        if found := self.newest(1, where, []):
            return str(found["file"][0])
        names, place = self._all([])["name"].unique().to_pylist(), f"the store '{self._store.location}'"
        if not names:
            raise UsageError(f"{place} has no runs")
        raise UsageError(f"no run is named '{name}' in {place}.{did_you_mean(name or '', names)}")

    def reruns(self, run_id: str, ceiling: str) -> list[str]:
        """Return the ids of a run's reruns. Runs that the index lacks are read only if their id is below `ceiling`."""
        rows = self.summaries([], [other for other in self._index.unread if run_id < other < ceiling])
        reruns = rows["file"].filter(equals(rows["rerun_of"], run_id)).to_pylist()
        return sorted(other for other in reruns if run_id < other < ceiling)

    def possibly_on(self, nodes: Iterable[str]) -> list[str]:
        """Return the ids of the runs that trained on any of the nodes, and of the unreadable ones."""
        rows = self.summaries([])
        hosts, names = rows["nodes"], [node.encode(errors="backslashreplace") for node in nodes]
        is_named = pc.is_in(pc.list_flatten(hosts), pa.array(names, pa.string()))
        found = rows["file"].take(pc.list_parent_indices(hosts).filter(is_named)).to_pylist()
        return [*found, *self._unindexed.difference(rows["file"].to_pylist() if self._unindexed else ())]

    def order(self) -> list[str]:
        """Return the ids of all runs, oldest first."""
        return list(self._all([])["file"].to_pylist())

    def _all(self, problems: list[StoreError]) -> pa.Table:
        rows = self._index.rows
        table = _in_order(self._with_unread(rows, rows.schema), self._store)
        for run_id in self._unfinished:
            if pc.index(table["file"], run_id).as_py() < 0:
                earlier = np.flatnonzero(table["arrived"].to_numpy() <= (made := time_of(run_id)))
                place = earlier[-1] + 1 if len(earlier) else 0
                summary = next(map(_summary, readable(self._store.run, [run_id], problems)), [None] * len(_SUMMARY))
                row = to_table([(run_id, made, made, *summary)], SCHEMA).select(rows.column_names)
                table = pa.concat_tables([table.slice(0, place), row, table.slice(place)])
        return table

    def _with_unread(self, rows: pa.Table, schema: pa.Schema) -> pa.Table:
        """Add the times of the runs that have no row, since they were not read or are unreadable."""
        unread = pa.array(self._unindexed, pa.string())
        if unread and rows:
            unread = unread.filter(pc.invert(pc.is_in(unread, rows["file"].combine_chunks())))
        blank = [None] * (len(schema) - len(_TIMES))
        times = [(*times, *blank) for run_id in unread.to_pylist() for times in self._times_of(run_id)]
        return pa.concat_tables([rows, to_table(times, schema)])

    def _times_of(self, run_id: str) -> list[Row]:
        """Return no row for a run that has just been pruned."""
        entry = self._index.listing.entry(f"{run_id}.parquet")
        return [(run_id, time_of(run_id), entry.modified)] if entry else []

    def _rows_of(self, run_id: str) -> list[Row]:
        return self._rows_for(self._store.run(run_id))

    def _rows_for(self, run: Run) -> list[Row]:
        return [(*times, *_summary(run)) for times in self._times_of(run.run)]


def _in_order(table: pa.Table, store: "Store") -> pa.Table:
    made, arrived = table["made"].to_numpy(), table["arrived"].to_numpy()
    if imported := [name for name in store.files.names("imported") if name.isascii()]:
        is_imported = pc.is_in(table["file"], pa.array(imported)).to_numpy()
        arrived = np.where(is_imported, np.minimum(made, arrived), arrived)
        table = table.set_column(_TIMES.get_field_index("arrived"), "arrived", pa.array(arrived))
    by_arrival, bursts = np.argsort(arrived), np.zeros(len(table), np.int64)
    bursts[by_arrival[1:]] = np.cumsum(np.diff(arrived[by_arrival]) > _BURST_GAP_SECONDS)
    # A run cannot have been made after it arrived.
    keys = pa.table({"burst": bursts, "made": np.minimum(made, arrived), "file": table["file"].combine_chunks()})
    return table.take(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]))
