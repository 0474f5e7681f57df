"""The small files in a job's folder through which the parent process and the ranks communicate.

Each is written once, atomically. This needs only the standard library, so that a rank's supervisor starts quickly.
"""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprint.core.files import atomic_write

LAYOUT, ADDRESS, ROLL_CALL, STOP, NODELIST = "layout", "address", "roll-call", "stop", "nodelist"
STUCK = "stuck"
"""A process of the job on this host outlived SIGKILL."""
EXIT, ANSWER = ".exit", ".answer"
LOST_CONTACT = 75
"""The exit status of a rank that failed only because another went away."""
CAUSE = ".cause"
"""The error by which a rank lost contact. If no other rank failed, it is all that tells why."""


@dataclass(frozen=True)
class Layout:
    """What the parent process tells the supervisor of each rank."""

    ranks: int
    host: str
    node: str
    """The name that verdicts use for `host`."""
    variables: dict[str, str | None]
    """The environment variables to set for each rank. None unsets one."""
    parent: int | None = None
    """The id of a process on `host`. When it ends, the ranks are stopped."""
    first_rank: int = 0
    hosts: list[str] | None = None
    """The host of every rank. It is set in a multi-node job, where no single launcher knows them all."""
    rendezvous: str | None = None


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in its job."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    node: str
    rendezvous: str | None = None


class JobDir:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, name: str, content: Any = None) -> None:
        with atomic_write(self.folder / name) as draft:
            draft.write_text(json.dumps(content))

    def has(self, name: str) -> bool:
        # List the folder, because NFS remembers for a while that a name was absent.
        return name in os.listdir(self.folder)

    def wait_for(self, name: str) -> None:
        """Wait until a file is posted, or exit if the job is stopped first."""
        began = time.monotonic()
        with suppress(OSError):
            while STOP not in (names := os.listdir(self.folder)):
                if name in names:
                    return
                # Thousands of ranks may be asking one file server, so a long wait asks ever less often.
                time.sleep(min(0.01 + (time.monotonic() - began) / 100, 1))
        raise SystemExit("the job was stopped before it began")

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())

    def post_for(self, rank: int, suffix: str, content: Any) -> None:
        self.post(f"rank-{rank}{suffix}", content)

    def by_rank(self, suffix: str) -> dict[int, Any]:
        paths = self.folder.glob(f"rank-*{suffix}")
        return dict(sorted((int(path.stem.removeprefix("rank-")), self.read(path.name)) for path in paths))

    def is_stopped(self) -> bool:
        try:
            return self.has(STOP)
        except OSError:
            return True
