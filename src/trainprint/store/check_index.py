"""Finds the stored verdicts on a node or a run, and those that still count, without reading the others.

The index only chooses. The verdicts themselves are read from `checks/` and `fleets/`.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.core.errors import StoreError
from trainprint.core.verdict import Verdict
from trainprint.store.fleets import fleet_rows
from trainprint.store.index import Index, Row, equals, to_table
from trainprint.store.listing import readable_in_threads
from trainprint.store.records import Check, Run
from trainprint.store.store import Store

SCHEMA = pa.schema(
    {
        "file": pa.string(),
        # The verdict's row in a judgement. It is null for a verdict in `checks/`.
        "row": pa.int64(),
        # A verdict has a row for each node that it names. `is_own` marks the one that it is filed under.
        "node": pa.string(),
        "is_own": pa.bool_(),
        # A hash of what the verdict is about. Of those in one slot, a verdict on a later run replaces the others.
        "slot": pa.int64(),
        **dict.fromkeys(("is_fault", "is_pass"), pa.bool_()),
        **dict.fromkeys(("run", "rerun", "baseline", "report"), pa.string()),
    }
)
_NEEDED_FIELDS = [
    *("check", "checked", "verdict", "next", "exit_code", "reason", "name", "node", "run", "rerun", "baseline"),
    *("recurrence", "device", "divergence", "report", "suspects", "drill", "workload_key", "hosts"),
]


def read_index(
    store: Store, columns: Sequence[str], problems: list[StoreError], folders: Sequence[str] = ("checks", "fleets")
) -> pa.Table:
    """Return `file`, `row` and these columns of `SCHEMA`, for every readable verdict."""
    readers = {
        "checks": lambda name: _rows_of(name, None, store.check(name)),
        "fleets": lambda name: _fleet_rows(name, fleet_rows(store, name, columns=_NEEDED_FIELDS)),
    }
    columns = ["row", *columns]
    tables = [to_table([], SCHEMA).select(["file", *columns])]
    for folder in folders:
        try:
            index = Index(store, folder, SCHEMA, columns)
        except StoreError as error:
            problems.append(error)
            continue
        index.read(readers[folder], index.unread, problems)
        tables.append(index.rows)
    return pa.concat_tables(tables)


def index_judgement(store: Store, checks: Sequence[Check]) -> None:
    """Index a judgement that has just been stored, so that its readers need not."""
    with suppress(StoreError):
        Index(store, "fleets", SCHEMA, ["row"]).read(lambda name: _fleet_rows(name, checks), [checks[0].check], [])


def read_checks(store: Store, rows: pa.Table, problems: list[StoreError]) -> list[Check]:
    """Return the verdicts that these rows of the index stand for, oldest first."""
    files: dict[tuple[str, bool], set[int]] = {}
    for name, row in zip(rows["file"].to_pylist(), rows["row"].to_pylist(), strict=True):
        files.setdefault((name, row is None), set()).add(row)

    def read(file: tuple[str, bool]) -> list[Check]:
        name, is_alone = file
        return [store.check(name)] if is_alone else fleet_rows(store, name, sorted(files[file]))

    return [check for checks in readable_in_threads(read, sorted(files), problems) for check in checks]


def checks_of(store: Store, run: Run, problems: list[StoreError], *, in_fleets: bool = False) -> list[Check]:
    """Return the checks that name the run, oldest first. `in_fleets` adds its rows in the fleets' judgements."""
    rows = read_index(store, ["run", "rerun"], problems, ("checks", "fleets") if in_fleets else ("checks",))
    return read_checks(
        store, rows.filter(pc.or_(*(equals(rows[name], run.run) for name in ("run", "rerun")))), problems
    )


def checks_on(store: Store, node: str, problems: list[StoreError], *, limit: int | None = None) -> list[Check]:
    """Return the verdicts that name the node, alone or in a fleet, oldest first. `limit` keeps only the newest."""
    rows = read_index(store, ["node"], problems)
    rows = rows.filter(equals(rows["node"], node)).sort_by("file")
    return read_checks(store, rows if limit is None else rows.slice(max(0, len(rows) - limit)), problems)


def checked_runs(store: Store, run_ids: Sequence[str]) -> set[str]:
    """Return those of the runs that have had a verdict of their own, outside any fleet check."""
    if not run_ids:
        return set()
    rows, wanted = read_index(store, ["run", "rerun"], [], ["checks"]), pa.array(run_ids)
    return set(
        wanted.filter(pc.is_in(wanted, pa.chunked_array([*rows["run"].chunks, *rows["rerun"].chunks]))).to_pylist()
    )


def newest_in_slots(rows: pa.Table) -> pa.Table:
    """Keep in each slot the last verdict on its newest run, and those that followed. The others no longer count."""
    keys = pa.table({"slot": rows["slot"], "run": rows["run"].fill_null(""), "file": rows["file"]})

    def highest(table: pa.Table, column: str) -> pa.ChunkedArray:
        """Return, for each of `keys`, the highest value that its slot has in `table`."""
        found = table.group_by("slot", use_threads=False).aggregate([(column, "max")])
        return found[f"{column}_max"].take(pc.index_in(keys["slot"], found["slot"].combine_chunks()))

    on_newest_runs = keys.filter(pc.equal(keys["run"], highest(keys, "run")))
    return rows.filter(pc.greater_equal(keys["file"], highest(on_newest_runs, "file")))


def _fleet_rows(name: str, checks: Iterable[Check]) -> Iterator[Row]:
    for row, check in enumerate(checks):
        yield from _rows_of(name, row, check)


def _rows_of(name: str, row: int | None, check: Check) -> Iterator[Row]:
    is_fault, is_pass = check.verdict == Verdict.CORRUPT, check.verdict in (Verdict.BASELINED, Verdict.MATCH)
    subject: Row = (check.name, check.workload_key, check.device.key, check.drill, is_fault)
    if is_fault:
        # Each fault stands by itself, and only a repetition of it can replace it.
        step = check.divergence and check.divergence.step
        subject += (check.run, check.recurrence is None, check.node, check.suspects, step)
    report = check.report and _text(check.report.rpartition("/")[2])
    # The first release joined several hosts with commas.
    for node in dict.fromkeys([check.node, *check.node.split(","), *check.hosts, *check.suspects]):
        about = ascii((node, node in (check.hosts or [check.node]), subject)).encode()
        slot = int.from_bytes(hashlib.blake2b(about, digest_size=8).digest(), signed=True)
        runs = check.run, check.rerun, check.baseline
        yield name, row, _text(node), node == check.node, slot, is_fault, is_pass, *runs, report


def _text(name: str) -> bytes:
    return name.encode(errors="backslashreplace")
