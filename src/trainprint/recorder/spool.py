"""The files that a training process leaves for its parent: a spool of digests, and a summary.

The spool is JSON Lines, flushed at each step, so that a crash keeps the evidence up to it. A Parquet file would be
unreadable without its footer.
"""

import io
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainprint.core.files import atomic_write
from trainprint.recorder.sink import Summary

SPOOL_SUFFIX = ".spool"
_SUMMARY_SUFFIX = ".summary"
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Spool:
    """A sink that writes to the job's folder. A process that never trains leaves no file."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = folder
        self._files: dict[int, io.FileIO] = {}
        self._ids: list[int] = []
        self._ids_text = "[]"

    @property
    def _file(self) -> io.FileIO:
        """Each process has a file of its own, with a random name, since several may claim one rank."""
        if (pid := os.getpid()) not in self._files:
            # It is unbuffered, or a forked worker would write the parent's pending bytes again.
            self._files[pid] = io.FileIO(os.path.join(self._folder, uuid.uuid4().hex + SPOOL_SUFFIX), "xb")
        return self._files[pid]

    def append(self, block: dict[str, Any]) -> None:
        rest = dict(block)
        # Most steps have the ids of the step before, and hexadecimal digits need no escaping.
        if (ids := rest.pop("ids")) != self._ids:
            self._ids, self._ids_text = ids, _encode(ids)
        digests = rest.pop("digests")
        line = memoryview(f'{{"ids":{self._ids_text},"digests":"{digests}",{_encode(rest)[1:]}\n'.encode())
        file = self._file
        while line:
            line = line[file.write(line) :]

    def save(self, summary: Summary) -> None:
        with atomic_write(Path(str(self._file.name)).with_suffix(_SUMMARY_SUFFIX)) as draft:
            draft.write_text(json.dumps(asdict(summary)))

    def close(self) -> None:
        self._file.close()


def read_blocks(spool: Path) -> Iterator[dict[str, Any]]:
    with spool.open("rb") as file:
        for line in file:
            # The rest of an unfinished line may still be written, and must not be read as a line of its own.
            if not line.endswith(b"\n"):
                return
            yield json.loads(line)


def read_summaries(folder: Path) -> list[tuple[Summary, Path]]:
    """Return each process's summary with its spool, by rank."""
    found = [
        (Summary(**json.loads(path.read_text())), path.with_suffix(SPOOL_SUFFIX))
        for path in folder.glob(f"*{_SUMMARY_SUFFIX}")
    ]
    return sorted(found, key=lambda pair: pair[0].rank)


def newest_step(spool: Path) -> int:
    """Read the step that the spool has reached from its last bytes."""
    with spool.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
        _, found, rest = file.read().rpartition(b'"step":')
    number = rest.rstrip(b"}\n")
    return int(number) if found and number.isdigit() else 0
