"""Runs, traces, logs and checks in a store. Baselines are in baselines.py."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar

import pyarrow as pa

from trainprint.core.errors import DamagedFileError, StoreError, UsageError
from trainprint.store import claims, parquet, row_copies, snapshots
from trainprint.store.columns import Record
from trainprint.store.files import open_files
from trainprint.store.holds import Hold
from trainprint.store.records import ID_PATTERN, Check, Run, id_floor

if TYPE_CHECKING:
    from trainprint.store.run_index import RunIndex

R = TypeVar("R", bound=Record)
_SUFFIX = ".parquet"
MAX_RECORD_BYTES = 1 << 28
MAX_TABLE_BYTES = 1 << 33
MAX_LOG_BYTES = 1 << 24
# A fleet waits for all its nodes before it reruns any.
_RERUN_DELAY = timedelta(hours=2)
_HASH = re.compile(r"[0-9a-f]{64}")


class Store:
    def __init__(self, location: str | os.PathLike[str] | None = None, *, updates_indexes: bool = True) -> None:
        self.files = open_files(os.fspath(location or os.environ.get("TRAINPRINT_STORE") or "trainprint-store"))
        self.location = self.files.location
        self.updates_indexes = updates_indexes
        """Without it, a reader writes nothing. It then opens each record that the indexes lack, every time."""
        self._hold: Hold | None = None
        self._in_snapshots: dict[str, str] = {}
        """Where the snapshots that were read have their traces, by the paths that a stored run's would have."""

    def full_path(self, path: str) -> str:
        return f"{self.location.split('?')[0].rstrip('/')}/{path}"

    def read_table(self, path: str, columns: list[str] | None = None) -> pa.Table:
        return parquet.decode(self.read_bytes(path, MAX_TABLE_BYTES), self.full_path(path), columns)

    def read_bytes(self, path: str, max_bytes: int) -> bytes:
        with self._open(path) as file:
            if file.seek(0, os.SEEK_END) > max_bytes:
                raise DamagedFileError(f"{self.full_path(path)} is larger than {max_bytes >> 20:,} MiB")
            file.seek(0)
            return file.read()

    @contextmanager
    def open_verified(self, path: str) -> Iterator[BinaryIO]:
        """Verify and open a file that may be too large to hold in memory."""
        with self._open(path) as file:
            parquet.verify(file, self.full_path(path))
            yield file

    def read_records(self, path: str, kind: type[R]) -> list[R]:
        content = self.read_bytes(path, MAX_RECORD_BYTES)
        try:
            if (row := row_copies.read(content)) is not None:
                parquet.verify(io.BytesIO(content), self.full_path(path))
                return [kind.from_row(row)]
            table = parquet.decode_bounded(
                content, self.full_path(path), parquet.MAX_RECORD_ROWS, version=kind.NEWEST_FORMAT
            )
            records = kind.from_table(table)
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise DamagedFileError(f"{self.full_path(path)} is not a {kind.__name__.lower()}: {error}") from error
        if not records:
            raise DamagedFileError(f"{self.full_path(path)} is damaged: it has no rows")
        return records

    def create_record(self, path: str, record: Record) -> None:
        if not self.files.create(path, parquet.encode_row(type(record).to_table([record]))):
            raise StoreError(f"{self.full_path(path)} exists already")

    def ids(self, folder: str, prefix: str = "") -> list[str]:
        """Return the ids of the records in a folder, oldest first."""
        pattern = re.compile(ID_PATTERN + re.escape(_SUFFIX))
        names = (name for name in self.files.listing(folder).names if name.startswith(prefix))
        return sorted(name.removesuffix(_SUFFIX) for name in names if pattern.fullmatch(name))

    def run_index(self, *columns: str) -> "RunIndex":
        # Storing a run should not load pyarrow's compute functions.
        from trainprint.store.run_index import RunIndex

        return RunIndex(self, columns)

    def arrivals(self) -> dict[str, float]:
        """Return the time at which each run reached the store, oldest first."""
        return self.run_index().arrival_times()

    def unfinished_runs(self) -> list[str]:
        """Return the ids of the runs that have only snapshots so far."""
        ids = (name for name in self.files.names(snapshots.FOLDER) if re.fullmatch(ID_PATTERN, name))
        return [
            run_id
            for run_id in ids
            if snapshots.newest_snapshot(self.files, run_id) and not self.files.exists(run_path(run_id))
        ]

    @contextmanager
    def holding_new_runs(self) -> Iterator[None]:
        """Keep the runs that are added in this block from `prune`, until the block ends."""
        with Hold(self.files) as self._hold:
            try:
                yield
            finally:
                self._hold = None

    def add_run(self, run: Run) -> None:
        """Call it after the run's traces and logs are in: this file is what makes the run visible."""
        if self._hold:
            self._hold.add([run.run])
        self.create_record(run_path(run.run), run)
        self.release_shared(run)

    def add_shared(self, path: str, content: Path, run_id: str) -> None:
        """Store a trace or rng file, which other runs may share. It is safe from `prune` until the run is added."""
        claims.claim(self.files, Path(path).stem, run_id)
        self.files.create(path, content)

    def release_shared(self, run: Run) -> None:
        for path in shared_paths(run):
            claims.release(self.files, Path(path).stem, run.run)

    def run(self, run_id: str) -> Run:
        """Return the run or, if it is still being recorded, its newest snapshot."""
        try:
            return self._read_run(run_path(run_id), run_id)
        except DamagedFileError:
            snapshot = snapshots.newest_snapshot(self.files, run_id) if re.fullmatch(ID_PATTERN, run_id) else None
            if snapshot is None or self.files.exists(run_path(run_id)):
                # The run may have ended just now.
                return self._read_run(run_path(run_id), run_id)
        run = self._read_run(snapshot + _SUFFIX, run_id)
        self._in_snapshots |= {path: snapshots.path_beside(snapshot, path) for path in shared_paths(run)}
        return run

    def _read_run(self, path: str, run_id: str) -> Run:
        run = self.read_records(path, Run)[0]
        if run.run != run_id:
            raise DamagedFileError(f"{self.full_path(path)} is damaged: it holds another run")
        return run

    def find_run(self, reference: str) -> Run:
        """Find a run by its id, a prefix of one, `latest` or `NAME@latest`. A rerun is never the latest."""
        if re.fullmatch(ID_PATTERN, reference) and self.files.exists(run_path(reference)):
            return self.run(reference)
        if reference == "latest" or reference.endswith("@latest"):
            name = reference.removesuffix("@latest") if "@" in reference else None
            return self.run(self.run_index("name", "rerun_of").latest(name))
        found = sorted(
            {*self.ids("runs", reference), *(run for run in self.unfinished_runs() if run.startswith(reference))}
        )
        if len(found) > 1 and reference:
            raise UsageError(f"'{reference}' fits {len(found)} runs, among them {', '.join(found[-3:])}")
        if not found and not self.files.listing("runs").names and not self.unfinished_runs():
            raise UsageError(f"the store '{self.location}' has no runs")
        if not found or not reference:
            raise UsageError(f"no run '{reference}' in the store '{self.location}'. 'trainprint runs' lists them.")
        return self.run(found[0])

    def reruns_of(self, run: Run) -> list[Run]:
        """Return the reruns that followed the run. They are made straight after it, so later runs are not read."""
        trained = timedelta(milliseconds=sum(run.step_times_ms))
        ceiling = id_floor(run.started + 3 * trained + _RERUN_DELAY)
        reruns = []
        for run_id in self.run_index("rerun_of").reruns(run.run, ceiling):
            with suppress(DamagedFileError):
                reruns.append(self.run(run_id))
        return reruns

    def verify_traces(self, run: Run) -> None:
        for path in shared_paths(run):
            with self.open_verified(path):
                pass

    def add_logs(self, run_id: str, logs: dict[str, bytes]) -> None:
        for name, text in logs.items():
            self.files.create(f"logs/{run_id}/{name}", text)

    def log_paths(self, run_id: str) -> list[str]:
        return [self.full_path(f"logs/{run_id}/{name}") for name in self.files.names(f"logs/{run_id}")]

    def logs(self, run_id: str) -> dict[str, str]:
        """Return the text of each log by its full path. Only the end of a very long log is read."""
        logs = {}
        for name in (name for name in self.files.names(f"logs/{run_id}") if name.endswith(".log")):
            with self._open(f"logs/{run_id}/{name}") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_LOG_BYTES))
                logs[self.full_path(f"logs/{run_id}/{name}")] = file.read().decode(errors="replace")
        return logs

    def add_check(self, check: Check) -> None:
        self.create_record(f"checks/{check.check}{_SUFFIX}", check)

    def check(self, check_id: str) -> Check:
        return self.read_records(f"checks/{check_id}{_SUFFIX}", Check)[0]

    def _open(self, path: str) -> BinaryIO:
        for place in filter(None, (path, self._in_snapshots.get(path))):
            with suppress(FileNotFoundError):
                return self.files.open(place)
        raise DamagedFileError(f"{self.full_path(path)} is missing")


def run_path(run_id: str) -> str:
    if not re.fullmatch(ID_PATTERN, run_id):
        raise DamagedFileError(f"{run_id!r} is not a run's id")
    return f"runs/{run_id}{_SUFFIX}"


def shared_paths(run: Run) -> list[str]:
    """Return the paths of the run's trace, rng and step settings files, which equal runs share."""
    traces = (hashed_path("traces", name) for rank in run.ranks for name in rank.traces)
    settings = (hashed_path("step-settings", rank.step_settings) for rank in run.ranks if rank.step_settings)
    return list(dict.fromkeys([*traces, *(hashed_path("rng", rank.rng) for rank in run.ranks), *settings]))


def hashed_path(folder: str, content_hash: str) -> str:
    """Return the path of a file that is named by its hash. The name is checked, so it cannot leave the store."""
    if not _HASH.fullmatch(content_hash):
        raise DamagedFileError(f"{content_hash!r} is not the name of a file in {folder}/")
    return f"{folder}/{content_hash}{_SUFFIX}"
