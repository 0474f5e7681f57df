"""Deletes what is old and what nothing needs. What refers to a file goes before the file, so a crash leaves no gap."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.core.errors import StoreError
from trainprint.store import claims, index, snapshots
from trainprint.store.baselines import move_numbers, move_path, workload_keys
from trainprint.store.check_index import read_index
from trainprint.store.files import Entry
from trainprint.store.fleets import fleet_ids, read_fleet
from trainprint.store.listing import readable
from trainprint.store.lost_baselines import describe_loss, lost_moves
from trainprint.store.records import ID_PATTERN, Baseline, Check, id_floor
from trainprint.store.run_lists import read_judged, write_judged
from trainprint.store.store import Store, run_path
from trainprint.verdicts.state import NodeState, standing_faults

STALE_SECONDS = 24 * 3600
"""A draft, a claim or a file without its run is a dead writer's after this long."""
_OF_ONE_RUN = ("logs", "operators", "sketches", "diffs", "imported")
_SHARED = ("traces", "rng", "step-settings")
# These grow with the history, so they are only listed. A file's time is asked for once it may have to go.
_LARGE = ("runs", "checks", "fleets", "data", "reports", *_SHARED, *_OF_ONE_RUN)
_SMALL = ("baselines", "meetings", index.FOLDER, claims.FOLDER, snapshots.FOLDER)
_HASHED_FILE = re.compile(r"[\w-]+/([0-9a-f]{64})\.parquet")
_FIRST_BATCH, _LARGEST_BATCH = 50, 3200


@dataclass
class Pruned:
    files: list[Entry] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    spared_runs: list[str] = field(default_factory=list)
    """Old enough to go, but needed."""


def prune(store: Store, before: datetime, *, dry_run: bool = False) -> Pruned:
    return _Pruner(store, before, dry_run).run()


class _Pruner:
    def __init__(self, store: Store, before: datetime, dry_run: bool) -> None:
        self._store, self._before, self._dry_run = store, before, dry_run
        self._floor = id_floor(before)
        self._listings = {folder: store.files.listing(folder) for folder in _LARGE}
        self._entries = {each.path: each for folder in _SMALL for each in store.files.walk(folder)}
        """The files of the small folders, and those of the large ones that have been looked at."""
        self._pruned = Pruned()
        self._read: set[str] = set()
        self._gone: set[str] = set()
        self._needed: set[str] = set()
        """Ids of runs and checks, hashes of traces, and names of reports."""

    def run(self) -> Pruned:
        problems: list[StoreError] = []
        states = standing_faults(self._store, problems)
        problems += [StoreError(describe_loss(self._store, path)) for path in lost_moves(self._store)]
        _require_none(problems)
        old_checks = self._survey_checks([check for state in states.values() for check in state.open_faults.values()])
        self._read_baselines()
        old = self._survey_runs()
        # Everything that decides has now been read: damage stops a prune before its first deletion.
        self._remember_nodes(states)
        stale = time.time() - STALE_SECONDS
        self._delete(self._left_by_writers(stale))
        self._delete(self._left_by_meetings(stale))
        self._delete(old_checks)
        self._delete(self._spent_snapshots(stale))

        self._delete_unclaimed({run: [run_path(run)] for run in old}, self._read_baselines_and_checks)
        self._pruned.runs = [run for run in old if run_path(run) in self._gone]
        self._pruned.spared_runs = [run for run in old if run_path(run) not in self._gone]
        self._read_runs(self._pruned.spared_runs)
        self._delete_unclaimed(self._hashed(*_SHARED) | self._left_by_runs(stale), self._read_runs)
        self._delete(f"reports/{name}" for name in self._listings["reports"].names if self._is_spent_report(name))
        cached = (self._entry(path) for paths in self._hashed("data").values() for path in paths)
        self._delete(entry.path for entry in cached if entry and entry.modified < self._before.timestamp())
        return self._pruned

    def _remember_nodes(self, states: Mapping[str, NodeState]) -> None:
        """A node that has fallen silent must still be missed once its last verdict is gone."""
        judged = read_judged(self._store, [])
        known = {node: state.last_run for node, state in states.items() if state.last_run}
        if known.keys() - judged.last_runs.keys() and not self._dry_run:
            write_judged(self._store, replace(judged, last_runs=known | judged.last_runs))

    def _survey_checks(self, standing: list[Check]) -> list[str]:
        """Note what the verdicts that stay need, and return the paths of the others.

        Every judgement repeats an open fault, and it is enough to keep the one that `standing` has.
        """
        problems: list[StoreError] = []
        for check in standing:
            self._keep(check)
        old = []
        for folder in ("checks", "fleets"):
            rows = read_index(self._store, ["run", "rerun", "baseline", "report"], problems, [folder])
            files = rows["file"].unique().to_pylist()
            self._read.update(files)
            # A verdict that came after the listing may be a fault that `standing` lacks, whatever its date.
            listed = set(self._listings[folder].names)
            spent = {name for name in files if name < self._floor and f"{name}.parquet" in listed} - self._needed
            old += [f"{folder}/{name}.parquet" for name in sorted(spent)]
            late = pa.array([name for name in files if f"{name}.parquet" not in listed], pa.string())
            rows = rows.filter(pc.or_(pc.greater_equal(rows["file"], self._floor), pc.is_in(rows["file"], late)))
            for column in rows.drop_columns("row").columns:
                self._needed.update(column.unique().drop_null().to_pylist())
        _require_none(problems)
        return old

    def _survey_runs(self) -> list[str]:
        """Note what the runs that stay need, and return the old runs. One that is to go may be damaged."""
        problems: list[StoreError] = []
        ids = self._store.ids("runs")
        old = ids[: bisect_left(ids, self._floor)]
        kept = [*(run for run in old if run in self._needed), *ids[len(old) :]]
        rows = self._store.run_index("shared").summaries(problems, kept)
        _require_none(problems)
        rows = rows.filter(pc.is_in(rows["file"], pa.array(kept, pa.string())))
        self._read.update(read := rows["file"].to_pylist())
        self._needed.update(read, pc.list_flatten(rows["shared"]).unique().to_pylist())
        return old

    def _read_baselines(self) -> None:
        store = self._store
        problems: list[StoreError] = []
        paths = (move_path(key, number) for key in workload_keys(store) for number in move_numbers(store, key))
        for rows in readable(lambda path: store.read_records(path, Baseline), self._unread(paths), problems):
            self._needed.update(row.run for row in rows)
        _require_none(problems)

    def _read_baselines_and_checks(self) -> None:
        """Keep all that has been written since the survey."""
        store = self._store
        problems: list[StoreError] = []
        self._read_baselines()
        for check in readable(store.check, self._unread(store.ids("checks")), problems):
            self._keep(check)
        for checks in readable(lambda name: read_fleet(store, name), self._unread(fleet_ids(store)), problems):
            for check in checks:
                self._keep(check)
        _require_none(problems)

    def _keep(self, check: Check) -> None:
        report = (check.report or "").rpartition("/")[2]
        self._needed.update(filter(None, (check.check, check.run, check.rerun, check.baseline, report)))

    def _read_runs(self, ids: Iterable[str] | None = None) -> None:
        """Keep what these runs need, or by default those that have been written since the survey."""
        problems: list[StoreError] = []
        for run in readable(self._store.run, self._unread(self._store.ids("runs") if ids is None else ids), problems):
            self._needed.update([run.run, *(name for rank in run.ranks for name in (*rank.traces, rank.rng))])
            self._needed.update(rank.step_settings for rank in run.ranks if rank.step_settings)
        _require_none(problems)

    def _unread(self, names: Iterable[str]) -> list[str]:
        fresh = sorted(set(names) - self._read)
        self._read.update(fresh)
        return fresh

    def _entry(self, path: str) -> Entry | None:
        folder, _, name = path.partition("/")
        return self._entries.get(path) or (self._listings[folder].entry(name) if folder in self._listings else None)

    def _entries_in(self, folder: str) -> list[Entry]:
        return [entry for path, entry in self._entries.items() if path.startswith(f"{folder}/")]

    def _hashed(self, *folders: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in (f"{folder}/{name}" for folder in folders for name in self._listings[folder].names):
            if match := _HASHED_FILE.fullmatch(path):
                found.setdefault(match[1], []).append(path)
        return found

    def _left_by_writers(self, stale: float) -> list[str]:
        """Find the drafts and claims of dead writers. A draft among a run's logs goes with them."""
        drafts = [
            *(f"{folder}/{name}" for folder, each in self._listings.items() for name in each.names if name[0] == "."),
            *self._entries,
        ]
        found = [self._entry(path) for path in drafts if path.endswith(".draft")] + [*self._entries_in(claims.FOLDER)]
        return [entry.path for entry in found if entry and entry.modified < stale]

    def _left_by_runs(self, stale: float) -> dict[str, list[str]]:
        """Find the logs and similar files of deleted runs. A young one may belong to a run that is not stored yet."""
        found: dict[str, list[str]] = {}
        for folder in _OF_ONE_RUN:
            for run in self._listings[folder].names:
                if run not in self._needed and re.fullmatch(ID_PATTERN, run):
                    file = self._entry(path := f"{folder}/{run}")
                    for entry in [file] if file else self._store.files.walk(path):
                        if run_path(run) in self._gone or entry.modified < stale:
                            found.setdefault(run, []).append(entry.path)
                            self._entries[entry.path] = entry
        return found

    def _left_by_meetings(self, stale: float) -> list[str]:
        """Find the files of dead multi-node jobs. A live job adds a file every few seconds."""
        entries = self._entries_in("meetings")
        alive = {entry.path.rpartition("/")[0] for entry in entries if entry.modified >= stale}
        return [entry.path for entry in entries if entry.path.rpartition("/")[0] not in alive]

    def _spent_snapshots(self, stale: float) -> list[str]:
        """Find the snapshots of runs that have been stored, and the old ones of runs whose machine went down."""
        by_run: dict[str, list[Entry]] = {}
        for entry in self._entries_in(snapshots.FOLDER):
            if re.fullmatch(ID_PATTERN, run := entry.path.split("/")[1]):
                by_run.setdefault(run, []).append(entry)
        spent = []
        for run, entries in by_run.items():
            is_dead = max(entry.modified for entry in entries) < min(stale, self._before.timestamp())
            if self._entry(run_path(run)) or (is_dead and run not in self._needed):
                spent += [entry.path for entry in entries]
        return spent

    def _is_spent_report(self, name: str) -> bool:
        ids = [] if name in self._needed else re.findall(ID_PATTERN, name)
        return bool(ids) and max(ids) < self._floor and self._needed.isdisjoint(ids)

    def _delete_unclaimed(self, paths: dict[str, list[str]], read_new_references: Callable[[], None]) -> None:
        subjects = [subject for subject in paths if subject not in self._needed]
        if self._dry_run:
            held = claims.claimed_subjects(self._store.files)
            self._delete(path for subject in subjects if subject not in held for path in paths[subject])
            return
        size = _FIRST_BATCH
        while subjects:
            batch, subjects = subjects[:size], subjects[size:]
            started = time.monotonic()
            with claims.pruning(self._store.files, batch) as held:
                reading = time.monotonic()
                read_new_references()
                reading = time.monotonic() - reading
                for subject in batch:
                    if time.monotonic() > started + claims.PRUNER_SECONDS:
                        raise StoreError("the store answers too slowly to be pruned beside its writers. Try again.")
                    if subject not in held and subject not in self._needed:
                        self._delete(paths[subject])
            # Each batch lists whole folders again, so a quick store gets large batches.
            is_quick = time.monotonic() - started - reading < claims.PRUNER_SECONDS / 10
            size = min(2 * size, _LARGEST_BATCH) if is_quick else max(size // 2, _FIRST_BATCH)

    def _delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._gone and (entry := self._entry(path)):
                if not self._dry_run:
                    self._store.files.delete(path)
                self._gone.add(path)
                self._pruned.files.append(entry)


def _require_none(problems: list[StoreError]) -> None:
    if problems:
        raise StoreError(
            f"cannot prune without knowing what this file needs: {problems[0]}. 'trainprint verify' lists all such."
        )
