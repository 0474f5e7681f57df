"""Temporary folders that are removed, with the processes of their jobs, even if this process is killed.

A shell waits on a pipe that only this process holds. If the pipe closes without a word, the shell runs
`python -m trainprint.launch.scratch FOLDER`, which cleans up.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainprint.core.plan import JOB_VARIABLE
from trainprint.launch.processes import end_orphans

_WATCH = 'trap "" HUP INT TERM; read -r word || exec "$@"'


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with removed_afterwards(Path(tempfile.mkdtemp(prefix="trainprint-"))) as folder:
        yield folder


@contextlib.contextmanager
def removed_afterwards(folder: Path) -> Iterator[Path]:
    clean_up = [sys.executable, "-P", "-m", "trainprint.launch.scratch", str(folder)]
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCH, "trainprint-watcher", *clean_up],
        env={name: value for name, value in os.environ.items() if name != JOB_VARIABLE},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # A signal to this process's whole group must not reach it.
        start_new_session=True,
    ) as watcher:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            watcher.communicate(b"done\n")


if __name__ == "__main__":
    end_orphans(Path(sys.argv[1]))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
