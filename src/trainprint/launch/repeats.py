"""Runs one job over and over for a soak, with as little idle time between the runs as is safe."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from trainprint.core.job_dir import JobDir
from trainprint.core.plan import Plan
from trainprint.core.settings import Settings
from trainprint.launch.execution import Execution
from trainprint.launch.launchers import environment
from trainprint.launch.processes import Ending, Launch
from trainprint.launch.ranks import Launcher
from trainprint.launch.scratch import scratch_folder
from trainprint.training.resident import NEXT_JOB, POLL_SECONDS, TRAINED

Repeats = Generator[Execution, None, None]


def repeats(first: Execution, of_run: str) -> Repeats:
    """Yield executions that are ready to train. Asking for the next, or closing the generator, ends the last one."""
    settings, workload = first.settings, first.settings.workload
    # Only our own workloads are known to keep nothing from one training to the next.
    if workload and workload.target.startswith("trainprint.") and settings.engine.name == "single":
        with scratch_folder() as folder:
            resident = Resident(folder)
            try:
                yield from _in_turn(lambda: _ResidentExecution(settings, of_run, resident), ahead=False)
            finally:
                resident.end()
    else:
        # The other tasks of a multi-node job run one execution at a time.
        ahead = first.multi_node_job is None
        yield from _in_turn(lambda: first.rerun(of_run, show_output=False), ahead=ahead)


def _in_turn(make: Callable[[], Execution], *, ahead: bool) -> Repeats:
    """Yield one execution after another. With `ahead`, the next one loads torch while this one trains."""
    with ExitStack() as waiting:
        upcoming = None
        while True:
            execution = upcoming or waiting.enter_context(make())
            with waiting.pop_all():
                upcoming = waiting.enter_context(make()) if ahead else None
                yield execution


class Resident:
    """A launcher that keeps one process for job after job, and restarts it after a job that did not finish."""

    is_queued = False
    name = "process"

    def __init__(self, folder: Path) -> None:
        self._job_dir = JobDir(folder)
        self._process: Launch | None = None

    def submit(self, plan: Plan) -> Self:
        self._job = JobDir(Path(plan.folder))
        self._job_dir.post(NEXT_JOB, plan.folder)
        if self._process is None:
            folder = self._job_dir.folder
            command = [sys.executable, "-P", "-m", "trainprint.training.resident", str(folder)]
            self._process = Launch(command, folder, environment(plan, {}), log="start.log", hold_stdin=True)
        return self

    def wait(self, seconds: float) -> Ending | None:
        assert self._process is not None
        deadline = time.monotonic() + seconds
        while not self._job.has(TRAINED):
            if (ending := self._process.wait(POLL_SECONDS)) or time.monotonic() > deadline:
                return ending
        return Ending("exited")

    def stop(self) -> None:
        if not self._job.has(TRAINED):
            self.end()

    def end(self) -> None:
        process, self._process = self._process, None
        if process:
            process.stop()


class _ResidentExecution(Execution):
    def __init__(self, settings: Settings, of_run: str, resident: Resident) -> None:
        super().__init__(settings, rerun_of=of_run)
        self._resident = resident

    def _start(self) -> Launcher:
        return self._resident.submit(self.plan)
