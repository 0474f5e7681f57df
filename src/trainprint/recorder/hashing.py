"""Content hashes of a user's files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

WHOLE_FILE_BYTES = 1 << 28
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 20


class FirstHashes:
    """Keeps each file's hash as it was when first asked for, since people edit files while a training runs."""

    def __init__(self) -> None:
        self._hashes: dict[str, str | None] = {}

    def of(self, path: str) -> str | None:
        if path not in self._hashes:
            self._hashes[path] = hash_if_readable(path)
        return self._hashes[path]


def hash_file(path: str | Path) -> str:
    """Hash a file. Above 256 MiB, hash only its size and 64 evenly spaced blocks of 1 MiB."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= WHOLE_FILE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        hasher = hashlib.sha256(b"%d" % size)
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()[:16]


def hash_if_readable(path: str) -> str | None:
    try:
        return hash_file(path) if os.path.isfile(path) else None
    except OSError:
        return None


def hash_paths(paths: Iterable[Path]) -> str:
    """Hash the content of files, and of every file in folders."""
    files = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if not file.is_dir()]
    return combined(map(hash_file, files))


def combined(hashes: Iterable[str | None]) -> str:
    """Return one hash for several, in any order. None stands for a file that could not be read, and is left out."""
    return hashlib.sha256(" ".join(sorted(filter(None, hashes))).encode()).hexdigest()[:16]


def modified_at(path: str) -> float:
    """Return 0 for a file that is not there."""
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0
