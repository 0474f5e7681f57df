"""Snapshots of runs that are still being recorded. Once the run itself is stored, they no longer count.

`running/ID/N.parquet` is the run as of its Nth snapshot, and the files that it needs lie beside it. They stay out of
`traces/`, where other runs could come to share them, so that each snapshot can replace the one before.
"""

import re
from contextlib import suppress
from pathlib import Path

from trainprint.core.errors import StoreError
from trainprint.store.files import Files, FolderFiles

FOLDER = "running"
STILL_RUNNING = "it is still running, or its machine went down"
"""The `error` of a snapshot's run."""
_RUN_FILE = re.compile(r"(\d+)\.parquet")


def add_snapshot(files: Files, run_id: str, staged: Path) -> None:
    """Publish the run that is alone in the store `staged`."""
    folder = f"{FOLDER}/{run_id}"
    names = files.names(folder)
    last = _newest(names)
    # Files that an attempt left behind have a number too, which must not be used again.
    number = max((int(head) for name in names if (head := name.partition(".")[0]).isdecimal()), default=0) + 1
    run_file = f"runs/{run_id}.parquet"
    for entry in FolderFiles(staged).walk(""):
        if entry.path != run_file:
            files.create(path_beside(f"{folder}/{number}", entry.path), staged / entry.path)
    files.create(f"{folder}/{number}.parquet", staged / run_file)
    # The last snapshot stays, since somebody may be reading it.
    for name in names:
        if not name.startswith(f"{last}."):
            files.delete(f"{folder}/{name}")


def newest_snapshot(files: Files, run_id: str) -> str | None:
    """Return the path of the run's newest snapshot, without `.parquet`."""
    number = _newest(files.names(f"{FOLDER}/{run_id}"))
    return None if number is None else f"{FOLDER}/{run_id}/{number}"


def path_beside(snapshot: str, path: str) -> str:
    """Return where a snapshot has the file that a stored run would have at `path`."""
    return f"{snapshot}.{path.replace('/', '.')}"


def drop_snapshots(files: Files, run_id: str) -> None:
    """Call it once the run is stored. What cannot be deleted is left for `prune`."""
    with suppress(StoreError):
        for entry in files.walk(f"{FOLDER}/{run_id}"):
            files.delete(entry.path)


def _newest(names: list[str]) -> int | None:
    return max((int(found[1]) for found in map(_RUN_FILE.fullmatch, names) if found), default=None)
