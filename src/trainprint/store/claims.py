"""Keeps `prune` from deleting a file that a writer is about to refer to, with no lock that a crash could leave shut.

Each side first creates an empty file that names the subject (a trace's hash, or a run's id), and only then looks for
the other side's. So at least one sees the other: the pruner spares the subject, or the writer waits until the pruner
is done and then finds it gone.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from trainprint.core.errors import StoreError
from trainprint.store.files import Files
from trainprint.store.records import new_id

FOLDER = "claims"
_PRUNING = "prune"
PRUNER_SECONDS = 30.0
"""A pruner deletes nothing later than this after its notice."""
WRITER_PATIENCE_SECONDS = 120.0
"""A notice that a writer has watched for this long is a dead pruner's."""


def claim(files: Files, subject: str, owner: str) -> None:
    """Call it before looking whether the subject is in the store."""
    claim_all(files, {subject}, owner)


def claim_all(files: Files, subjects: Collection[str], owner: str) -> None:
    for subject in subjects:
        files.create(f"{FOLDER}/{subject}.{owner}", b"")
    notices = [name for name in files.names(FOLDER) if name.endswith(_PRUNING) and name.partition(".")[0] in subjects]
    deadline = time.monotonic() + WRITER_PATIENCE_SECONDS
    for name in notices:
        while files.exists(f"{FOLDER}/{name}") and time.monotonic() < deadline:
            time.sleep(0.05)
        _remove(files, name)


def release(files: Files, subject: str, owner: str) -> None:
    """Call it once the file that refers to the subject is in."""
    _remove(files, f"{subject}.{owner}")


@contextmanager
def claimed(files: Files, subject: str) -> Iterator[None]:
    owner = new_id()
    claim(files, subject, owner)
    try:
        yield
    finally:
        release(files, subject, owner)


def claimed_subjects(files: Files) -> set[str]:
    return {name.partition(".")[0] for name in files.names(FOLDER) if not name.endswith(_PRUNING)}


@contextmanager
def pruning(files: Files, subjects: Collection[str]) -> Iterator[set[str]]:
    """Yield the subjects that writers have claimed. Before deleting any other, read what refers to it again."""
    owner = f"{new_id()}.{_PRUNING}"
    try:
        for subject in subjects:
            files.create(f"{FOLDER}/{subject}.{owner}", b"")
        yield claimed_subjects(files)
    finally:
        for subject in subjects:
            release(files, subject, owner)


def _remove(files: Files, name: str) -> None:
    # A writer may lack the right to delete. What it leaves goes stale, and is pruned.
    with suppress(StoreError):
        files.delete(f"{FOLDER}/{name}")
