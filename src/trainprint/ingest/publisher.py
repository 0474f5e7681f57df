"""The process beside `trainprint.record`: `python -m trainprint.ingest.publisher FOLDER PARENT`.

It publishes snapshots of the run so far. If the training dies, it stores the steps that were recorded. A thread could
do neither safely: it would slow the training, and the packages that it imports would enter the run's platform.
"""

import json
import os
import select
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainprint.core.errors import TrainprintError
from trainprint.core.files import atomic_write
from trainprint.core.progress import announce
from trainprint.ingest.side_process import start_side_process

_DRAFT = "draft.json"
_FIRST_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 5, 60
_PAUSE_PER_AGE = 0.1
# Each snapshot reads the whole spool. A pause of 20 times its cost keeps that under 5% of one core.
_PAUSE_PER_COST = 20


class Publisher:
    """The training's handle on that process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process = start_side_process("trainprint.ingest.publisher", str(folder), str(os.getpid()))

    def describe(self, store: str, draft: dict[str, Any]) -> None:
        """Say where the run goes, and give the JSON form of what is known of it."""
        with atomic_write(self._folder / _DRAFT) as file:
            file.write_text(json.dumps({"store": store, "draft": draft}))

    def publish_now(self, patience_seconds: float) -> None:
        process = self._process
        assert process.stdin and process.stdout
        if process.poll() is None:
            with suppress(OSError, ValueError):
                process.stdin.write(b"!")
                if _is_readable(process.stdout.fileno(), patience_seconds):
                    process.stdout.read(1)

    def stop(self) -> None:
        with self._process:
            self._process.kill()


def _is_readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _publish_until_orphaned(folder: Path, parent: int) -> None:
    began, published_bytes = time.monotonic(), 0
    due = began + _FIRST_PAUSE_SECONDS
    # A fork of the training holds the pipe open too, so the parent's id is watched as well.
    while os.getppid() == parent:
        is_asked = _is_readable(0, 0.5)
        if is_asked and not os.read(0, 1):
            return
        if is_asked or time.monotonic() > due:
            from trainprint.ingest.unfinished import publish_snapshot, spooled_bytes

            started = time.process_time()
            # A store that is away now may be back for the next snapshot. The end of the run reports it otherwise.
            with suppress(TrainprintError, OSError):
                if (size := spooled_bytes(folder)) > published_bytes:
                    publish_snapshot(folder, **json.loads((folder / _DRAFT).read_text()))
                    published_bytes = size
            now, cost = time.monotonic(), time.process_time() - started
            by_age = min(_PAUSE_PER_AGE * (now - began), _LONG_PAUSE_SECONDS)
            due = now + max(_FIRST_PAUSE_SECONDS, by_age, _PAUSE_PER_COST * cost)
        if is_asked:
            with suppress(BrokenPipeError):
                os.write(1, b"!")


def _main(folder: Path, parent: int) -> None:
    _publish_until_orphaned(folder, parent)
    from trainprint.ingest.unfinished import spooled_bytes, store_orphaned

    try:
        if spooled_bytes(folder):
            store_orphaned(folder, **json.loads((folder / _DRAFT).read_text()))
    except TrainprintError as error:
        announce(str(error))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
