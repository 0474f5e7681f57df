"""Deletes what is old and what nothing needs. What refers to a file goes before the file, so a crash leaves no gap."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from trainprint.core.errors import StoreError
from trainprint.store import claims, snapshots
from trainprint.store.baselines import move_numbers, move_path, workload_keys
from trainprint.store.files import Entry
from trainprint.store.fleets import fleet_ids, fleet_path, read_fleet
from trainprint.store.listing import readable
from trainprint.store.lost_baselines import describe_loss, lost_moves
from trainprint.store.records import ID_PATTERN, Baseline, Check, id_floor
from trainprint.store.run_lists import read_judged, write_judged
from trainprint.store.store import Store, run_path
from trainprint.verdicts.state import NodeState, node_states

STALE_SECONDS = 24 * 3600
"""A draft, a claim or a file without its run is a dead writer's after this long."""
_OF_ONE_RUN = ("logs", "operators", "sketches", "diffs", "imported")
_RECORDS = ("runs", "checks", "fleets", "baselines")
_SHARED = ("traces", "rng", "step-settings")
_FOLDERS = (*_RECORDS, *_SHARED, "data", "reports", "meetings", *_OF_ONE_RUN, claims.FOLDER, snapshots.FOLDER)
_HASHED_FILE = re.compile(r"[\w-]+/([0-9a-f]{64})\.parquet")
_BATCH = 50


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
        self._entries: dict[str, dict[str, Entry]] = {}
        self._pruned = Pruned()
        self._read: set[str] = set()
        self._gone: set[str] = set()
        self._needed: set[str] = set()
        """Ids of runs and checks, hashes of traces, and names of reports."""
        self._old_checks: list[str] = []
        """Paths, of judgements of fleets too."""
        self._open_faults: set[tuple[str, str | None]] = set()
        """The id of a check, and that of its run. Every judgement repeats an open fault, and one is enough to keep."""

    def run(self) -> Pruned:
        self._entries = {folder: {each.path: each for each in self._store.files.walk(folder)} for folder in _FOLDERS}
        problems: list[StoreError] = []
        states = node_states(self._store, problems)
        problems += [StoreError(describe_loss(self._store, path)) for path in lost_moves(self._store)]
        _require_none(problems)
        self._open_faults = {
            (check.check, check.run) for state in states.values() for check in state.open_faults.values()
        }
        self._read_baselines_and_checks()
        old = [run for run in self._store.ids("runs") if run < self._floor]
        self._read_runs(passing_over=set(old) - self._needed)
        # Everything that decides has now been read: damage stops a prune before its first deletion.
        self._remember_nodes(states)
        stale = time.time() - STALE_SECONDS
        for folder, entries in self._entries.items():
            leftovers = (each for each in entries.values() if folder == claims.FOLDER or each.path.endswith(".draft"))
            self._delete(each.path for each in leftovers if each.modified < stale)
        self._delete(self._left_by_meetings(stale))
        self._delete(self._old_checks)
        self._delete(self._spent_snapshots(stale))

        self._delete_unclaimed({run: [run_path(run)] for run in old}, self._read_baselines_and_checks)
        self._pruned.runs = [run for run in old if run_path(run) in self._gone]
        self._pruned.spared_runs = [run for run in old if run_path(run) not in self._gone]
        self._read_runs()
        self._delete_unclaimed(self._hashed(*_SHARED) | self._left_by_runs(stale), self._read_runs)
        self._delete(filter(self._is_spent_report, self._entries["reports"]))
        cached = (path for paths in self._hashed("data").values() for path in paths)
        self._delete(path for path in cached if self._entries["data"][path].modified < self._before.timestamp())
        return self._pruned

    def _remember_nodes(self, states: Mapping[str, NodeState]) -> None:
        """A node that has fallen silent must still be missed once its last verdict is gone."""
        judged = read_judged(self._store, [])
        known = {node: state.last_run for node, state in states.items() if state.last_run}
        if known.keys() - judged.last_runs.keys() and not self._dry_run:
            write_judged(self._store, replace(judged, last_runs=known | judged.last_runs))

    def _read_baselines_and_checks(self) -> None:
        store = self._store
        problems: list[StoreError] = []
        paths = (move_path(key, number) for key in workload_keys(store) for number in move_numbers(store, key))
        for rows in readable(lambda path: store.read_records(path, Baseline), self._unread(paths), problems):
            self._needed.update(row.run for row in rows)
        for check in readable(store.check, self._unread(store.ids("checks")), problems):
            if check.check < self._floor and not self._stands(check):
                self._old_checks.append(f"checks/{check.check}.parquet")
            else:
                self._keep(check)
        for checks in readable(lambda name: read_fleet(store, name), self._unread(fleet_ids(store)), problems):
            if (fleet_id := checks[0].check) < self._floor:
                checks = list(filter(self._stands, checks))
            if not checks:
                self._old_checks.append(fleet_path(fleet_id))
            for check in checks:
                self._keep(check)
        _require_none(problems)

    def _stands(self, check: Check) -> bool:
        return (check.check, check.run) in self._open_faults

    def _keep(self, check: Check) -> None:
        report = (check.report or "").rpartition("/")[2]
        self._needed.update(filter(None, (check.check, check.run, check.rerun, check.baseline, report)))

    def _read_runs(self, passing_over: Iterable[str] = ()) -> None:
        problems: list[StoreError] = []
        ids = set(self._store.ids("runs")).difference(passing_over, self._pruned.runs if self._dry_run else ())
        for run in readable(self._store.run, self._unread(ids), problems):
            self._needed.update([run.run, *(name for rank in run.ranks for name in (*rank.traces, rank.rng))])
            self._needed.update(rank.step_settings for rank in run.ranks if rank.step_settings)
        _require_none(problems)

    def _unread(self, names: Iterable[str]) -> list[str]:
        fresh = sorted(set(names) - self._read)
        self._read.update(fresh)
        return fresh

    def _hashed(self, *folders: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in (path for folder in folders for path in self._entries[folder]):
            if match := _HASHED_FILE.fullmatch(path):
                found.setdefault(match[1], []).append(path)
        return found

    def _left_by_runs(self, stale: float) -> dict[str, list[str]]:
        """Find the logs and similar files of deleted runs. A young one may belong to a run that is not stored yet."""
        found: dict[str, list[str]] = {}
        for entry in (entry for folder in _OF_ONE_RUN for entry in self._entries[folder].values()):
            run = entry.path.split("/")[1]
            if re.fullmatch(ID_PATTERN, run) and (run_path(run) in self._gone or entry.modified < stale):
                found.setdefault(run, []).append(entry.path)
        return found

    def _left_by_meetings(self, stale: float) -> list[str]:
        """Find the files of dead multi-node jobs. A live job adds a file every few seconds."""
        entries = self._entries["meetings"].values()
        alive = {entry.path.rpartition("/")[0] for entry in entries if entry.modified >= stale}
        return [entry.path for entry in entries if entry.path.rpartition("/")[0] not in alive]

    def _spent_snapshots(self, stale: float) -> list[str]:
        """Find the snapshots of runs that have been stored, and the old ones of runs whose machine went down."""
        by_run: dict[str, list[Entry]] = {}
        for entry in self._entries[snapshots.FOLDER].values():
            if re.fullmatch(ID_PATTERN, run := entry.path.split("/")[1]):
                by_run.setdefault(run, []).append(entry)
        spent = []
        for run, entries in by_run.items():
            is_dead = max(entry.modified for entry in entries) < min(stale, self._before.timestamp())
            if run_path(run) in self._entries["runs"] or (is_dead and run not in self._needed):
                spent += [entry.path for entry in entries]
        return spent

    def _is_spent_report(self, path: str) -> bool:
        ids = re.findall(ID_PATTERN, path)
        return bool(ids) and max(ids) < self._floor and self._needed.isdisjoint([*ids, path.rpartition("/")[2]])

    def _delete_unclaimed(self, paths: dict[str, list[str]], read_new_references: Callable[[], None]) -> None:
        subjects = [subject for subject in paths if subject not in self._needed]
        if self._dry_run:
            held = claims.claimed_subjects(self._store.files)
            self._delete(path for subject in subjects if subject not in held for path in paths[subject])
            return
        for start in range(0, len(subjects), _BATCH):
            batch = subjects[start : start + _BATCH]
            deadline = time.monotonic() + claims.PRUNER_SECONDS
            with claims.pruning(self._store.files, batch) as held:
                read_new_references()
                for subject in batch:
                    if time.monotonic() > deadline:
                        raise StoreError("the store answers too slowly to be pruned beside its writers. Try again.")
                    if subject not in held and subject not in self._needed:
                        self._delete(paths[subject])

    def _delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            entry = self._entries[path.partition("/")[0]].get(path)
            if entry and path not in self._gone:
                if not self._dry_run:
                    self._store.files.delete(path)
                self._gone.add(path)
                self._pruned.files.append(entry)


def _require_none(problems: list[StoreError]) -> None:
    if problems:
        raise StoreError(
            f"cannot prune without knowing what this file needs: {problems[0]}. 'trainprint verify' lists all such."
        )
