"""Starts child processes with a log each, and makes sure that none outlives its job."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from trainprint.core.errors import UsageError
from trainprint.core.job_dir import STUCK, JobDir
from trainprint.core.plan import JOB_VARIABLE
from trainprint.core.progress import announce

_GRACE_SECONDS = 3
STUCK_SECONDS = 60
"""A killed process may need a while to free its memory. One that is still there after this long is abandoned."""
# The kernel functions in which a process waits for a file system. A server that is away is no fault of a GPU.
_FILE_SYSTEM_WAIT = re.compile(
    r"rpc|nfs|lustre|ceph|fuse|gpfs|cxiWait|folio_wait|wait_on_page|io_schedule|request_wait_answer"
)
SCRIPT_GRACE_SECONDS = 10
"""A script may save a checkpoint on SIGTERM. Slurm allows 30 s, in which the run must be stored too."""


@dataclass(frozen=True)
class Ending:
    """How a job's processes ended, as seen from outside."""

    status: Literal["exited", "crashed", "timed_out", "incomplete"]
    error: str | None = None


class Launch:
    """One command that runs a job, and whatever it starts. Logs are the `*.log` files in the job's folder."""

    is_queued = False

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        *,
        log: str,
        name: str = "process",
        hold_stdin: bool = False,
        grace_seconds: float = _GRACE_SECONDS,
    ) -> None:
        self._folder, self.log, self.name, self._grace_seconds = folder, log, name, grace_seconds
        with (folder / log).open("ab") as output:
            try:
                # It gets its own session, so that Ctrl-C reaches only this process, which then stops it cleanly.
                self._process = subprocess.Popen(
                    command,
                    env={**environment, JOB_VARIABLE: str(folder)},
                    stdin=subprocess.PIPE if hold_stdin else subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"cannot start '{command[0]}': {error.strerror}") from error

    def wait(self, seconds: float) -> Ending | None:
        """Wait up to `seconds` for the command to end. Return None if it is still running."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return Ending("crashed", describe_exit(code)) if code else Ending("exited")

    def stop(self) -> None:
        marked = _processes_of(self._folder)
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(self._process.pid)
                marked += [leader, *leader.children(recursive=True)]
        survivors = end_processes(marked, self._grace_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        survivors = _wait_until_gone(survivors, STUCK_SECONDS)
        if survivors:
            announce(f"process {survivors[0].pid} did not end on SIGKILL, and is left behind")
        if any(not _waits_for_a_file_system(process) and _is_alive(process) for process in survivors):
            JobDir(self._folder).post(STUCK)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if survivors else _GRACE_SECONDS)
        if self._process.stdin:
            self._process.stdin.close()


def end_orphans(folder: Path) -> None:
    """End every process of a job whose command was killed."""
    # A launcher may start another worker as it is being stopped.
    for grace_seconds in (SCRIPT_GRACE_SECONDS, _GRACE_SECONDS):
        found = _processes_of(folder)
        for process in list(found):
            with contextlib.suppress(psutil.Error):
                found += process.children(recursive=True)
        end_processes(found, grace_seconds)


def _processes_of(folder: Path) -> list[psutil.Process]:
    """Launchers give their workers new sessions, and a dead launcher leaves orphans: the variable finds them all."""

    def is_marked(process: psutil.Process) -> bool:
        try:
            return process.environ().get(JOB_VARIABLE) == str(folder)
        except (psutil.Error, OSError):
            return False

    return list(filter(is_marked, psutil.process_iter()))


def end_processes(processes: list[psutil.Process], grace_seconds: float = _GRACE_SECONDS) -> list[psutil.Process]:
    """Send SIGTERM once to each process, and SIGKILL to those that remain after a few seconds. Return the rest."""
    processes = list(dict.fromkeys(processes))
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        processes = _wait_until_gone(processes, grace_seconds)
    return processes


def _wait_until_gone(processes: list[psutil.Process], seconds: float) -> list[psutil.Process]:
    deadline = time.monotonic() + seconds
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return processes


def _waits_for_a_file_system(process: psutil.Process) -> bool:
    for path in Path(f"/proc/{process.pid}").glob("task/*/wchan"):
        # A thread may end while the others are read.
        with contextlib.suppress(OSError):
            if _FILE_SYSTEM_WAIT.search(path.read_text()):
                return True
    return False


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process reads as a zombie once its first thread has ended, though a driver may hold on to another.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
