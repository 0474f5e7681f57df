"""`trainprint.diff`, `check`, `runs` and `trace`: the commands' answers, for a test or a notebook."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from trainprint.core.diff_result import Diff
from trainprint.core.errors import StoreError
from trainprint.store.listing import readable
from trainprint.store.records import Check, Run
from trainprint.store.references import Reference, find_run, opened_run
from trainprint.store.store import Store
from trainprint.store.traces import TRACE_SCHEMA, StoredTrace

Location = str | os.PathLike[str] | None
_RUN_COLUMNS = (
    *("run", "name", "node", "started", "status", "error", "fingerprint", "first_step", "last_step"),
    *("nonfinite", "faulted", "dry", "rerun_of", "losses", "step_times_ms"),
)
_SECTIONS = ("workload", "platform", "metrics")


def diff(a: Reference, b: Reference, *, store: Location = None) -> Diff:
    """Say whether two runs differ by rounding or are another computation. A side that is not calibrated is replayed.

    Each run is an id, a prefix of one, `latest`, `NAME@latest`, `NAME@baseline`, or the path of an archive.
    """
    from trainprint.diffing.side import Side
    from trainprint.tasks.diffing import diff_and_report

    opened = Store(store)
    with opened_run(opened, a) as first, opened_run(opened, b) as second:
        return diff_and_report(opened, Side(*first), Side(*second))


def check(run: str, *, store: Location = None) -> Check:
    """Give the verdict on a stored run, and store it, as `trainprint check` does with the default settings."""
    from trainprint.flows.chains import check_chain
    from trainprint.flows.configure import configure
    from trainprint.verdicts.policy import Policy

    opened = Store(store)
    return check_chain(opened, find_run(opened, run), Policy.of(configure([])))


def runs(*, store: Location = None) -> pa.Table:
    """Return a row for each stored run, oldest first. Settings and figures are columns, such as `workload.seed`."""
    opened = Store(store)
    problems: list[StoreError] = []
    found = list(readable(opened.run, opened.run_index().order(), problems))
    if problems:
        raise problems[0]
    table = Run.to_table(found).select(_RUN_COLUMNS)
    details = [dict(_details(run)) for run in found]
    for name in dict.fromkeys(name for each in details for name in each):
        table = table.append_column(name, _column([each.get(name) for each in details]))
    return table


def trace(run: Reference, *, store: Location = None) -> pa.Table:
    """Return a row for each recorded tensor of a run, rank by rank and in the order of execution."""
    with opened_run(Store(store), run) as (holder, found):
        stored = StoredTrace(holder, found)
        stored.verify()
        steps = [(rank.rank, rows) for rank in found.ranks for _, rows in stored.steps(rank.rank)]
    tables = [rows.add_column(0, "rank", pa.array([rank] * len(rows), pa.int64())) for rank, rows in steps]
    table = pa.concat_tables(tables) if tables else TRACE_SCHEMA.insert(0, pa.field("rank", pa.int64())).empty_table()
    digests = pa.array([each.hex() for each in table["digest"].to_pylist()], pa.string())
    return table.set_column(table.schema.get_field_index("digest"), "digest", digests)


def _details(run: Run) -> Iterator[tuple[str, Any]]:
    yield "device", run.device.name
    yield "ranks", len(run.ranks)
    for section in _SECTIONS:
        yield from _flattened(section, getattr(run, section))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    else:
        yield name, value


def _column(values: list[Any]) -> pa.Array:
    """A field whose type differs between runs becomes text."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(value) for value in values], pa.string())
