"""Starts child processes with a log each, and makes sure that none outlives its job."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from trainprint.core.errors import UsageError
from trainprint.core.plan import JOB_VARIABLE

_GRACE_SECONDS = 3


@dataclass(frozen=True)
class Ending:
    """How a job's processes ended, as seen from outside."""

    status: Literal["exited", "crashed", "timed_out"]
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
    ) -> None:
        self._folder, self.log, self.name = folder, log, name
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
        # Launchers give their workers new sessions, and a dead launcher leaves orphans: the variable finds them all.
        marked = [process for process in psutil.process_iter() if self._is_marked(process)]
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(self._process.pid)
                marked += [leader, *leader.children(recursive=True)]
        end_processes(marked)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()

    def _is_marked(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get(JOB_VARIABLE) == str(self._folder)
        except (psutil.Error, OSError):
            return False


def end_processes(processes: list[psutil.Process]) -> None:
    """Send SIGTERM to the processes, and SIGKILL to those that remain after a few seconds."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.02)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
