"""What a training process leaves for its parent: a spool of digests, and a summary.

The spool is JSON Lines, flushed at each step, so that a crash keeps the evidence up to it. A Parquet file would be
unreadable without its footer.
"""

import json
import os
import socket
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainprint.core.files import atomic_write

SPOOL_SUFFIX = ".spool"
_SUMMARY_SUFFIX = ".summary"
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class Summary:
    """Rewritten as the process learns more. Only an orderly end sets `status`."""

    rank: int = 0
    world_size: int = 1
    local_ranks: int | None = None
    """How many ranks to expect, where the others run on hosts that this job does not see."""
    host: str = field(default_factory=socket.gethostname)
    status: str | None = None
    """A run's status, or `refused` for a mistake in the settings or the input."""
    error: str | None = None
    first_step: int = 1
    last_step: int = 0
    planned_steps: int | None = None
    platform: dict[str, Any] = field(default_factory=dict)
    device: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fault_problem: str | None = None
    """Why the fault that was asked for could not be planted."""
    nonfinite_weights: bool = False
    final_stats: list[list[Any]] = field(default_factory=list)
    """[key, digest, norm, non-finite count] of the state at the end, when the last step was not known in advance."""


class Spool:
    """Named at random: several processes may claim one rank, and the parent must see them all."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder, uuid.uuid4().hex + SPOOL_SUFFIX)
        # Unbuffered, or a forked worker would write the parent's pending bytes again.
        self._file = self.path.open("xb", buffering=0)

    def append(self, block: dict[str, Any]) -> None:
        line = memoryview(_encode(block).encode() + b"\n")
        while line:
            line = line[self._file.write(line) :]

    def save(self, summary: Summary) -> None:
        with atomic_write(self.path.with_suffix(_SUMMARY_SUFFIX)) as draft:
            draft.write_text(json.dumps(asdict(summary)))

    def close(self) -> None:
        self._file.close()


def read_blocks(spool: Path) -> Iterator[dict[str, Any]]:
    with spool.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                yield json.loads(line)


def read_summaries(folder: Path) -> list[tuple[Summary, Path]]:
    """Each process's summary with its spool, by rank."""
    found = [
        (Summary(**json.loads(path.read_text())), path.with_suffix(SPOOL_SUFFIX))
        for path in folder.glob(f"*{_SUMMARY_SUFFIX}")
    ]
    return sorted(found, key=lambda pair: pair[0].rank)


def newest_step(spool: Path) -> int:
    """The step that the spool has reached, read from its end."""
    with spool.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
        _, found, rest = file.read().rpartition(b'"step":')
    number = rest.rstrip(b"}\n")
    return int(number) if found and number.isdigit() else 0
