"""Runs a job's ranks as the tasks of one Slurm job, which submitit submits."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from trainprint.core.engine_settings import EngineSettings
from trainprint.core.errors import UsageError
from trainprint.core.job_dir import EXIT, NODELIST, JobDir
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.launch.processes import Ending, end_processes
from trainprint.launch.rank_supervisor import supervise
from trainprint.launch.ranks import LAUNCHER_LOG

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("TIMEOUT", "GONE", "FINISHED", "INTERRUPTED"),
}
_NOT_RUNNING = ("PENDING", "CONFIGURING", "SUSPENDED")
# The controller serves the whole cluster, so it is asked ever less often.
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1.0, 15.0
# A shared file system may show the tasks' last files only after Slurm says that they ended.
_LATE_FILES_SECONDS = 5
# These say how to reach Slurm, or are the user's own defaults. They describe no job.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


def require_slurm(engine: EngineSettings) -> None:
    if engine.executor == "local" and engine.nodes > 1:
        raise UsageError(f"engine.executor=local runs on this host alone, not on engine.nodes={engine.nodes}")
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if engine.executor == "slurm" and shutil.which(program) is None:
            raise UsageError(f"engine=slurm needs {program}, which is not on the PATH. Run it on a login node.")


class SlurmJob:
    def __init__(self, settings: Settings, folder: Path) -> None:
        engine = settings.engine
        self._folder, self._is_local = folder, engine.executor == "local"
        self._state, self._asked, self._pause = "PENDING", 0.0, _FIRST_PAUSE_SECONDS
        self._announced: str | None = None
        self._ended: float | None = None
        try:
            with _outside_any_job():
                self._job = _executor(settings, folder / "submitit").submit(_task, folder, engine.ranks // engine.nodes)
        except (FailedJobError, FailedSubmissionError) as error:
            raise UsageError(f"Slurm did not accept the job: {str(error).strip()}") from error
        self.name = f"Slurm job {self._job.job_id}"

    @property
    def is_queued(self) -> bool:
        return self._state in _NOT_RUNNING

    def wait(self, seconds: float) -> Ending | None:
        time.sleep(seconds)
        now = time.monotonic()
        if self._ended is None and now > self._asked + self._pause:
            self._asked, self._pause = now, min(1.2 * self._pause, _MAX_PAUSE_SECONDS)
            self._state = self._read_state() or self._state
            self._ended = now if self._state in _ENDED else None
            if self._state != self._announced:
                self._announced = self._state
                announce(f"{self.name} is {self._state.lower()}")
        if self._ended is None or now < self._ended + _LATE_FILES_SECONDS:
            return None
        error = f"ended as {self._state}"
        if not any(self._folder.glob("rank-*")):
            error += f" (can its nodes see engine.folder, {self._folder.parent}?)"
        return Ending("crashed", error)

    def stop(self) -> None:
        if self._is_local:
            with contextlib.suppress(psutil.Error):
                controller = psutil.Process(int(self._job.job_id))
                end_processes([controller, *controller.children(recursive=True)])
            self._job.done()
        elif self._ended is None and not self._all_succeeded():
            self._job.cancel(check=False)
            announce(f"{self.name} is cancelled")
        if not self._all_succeeded():
            logs = sorted((self._folder / "submitit").glob("*_log.*"))
            (self._folder / LAUNCHER_LOG).write_bytes(b"".join(path.read_bytes() for path in logs))

    def _all_succeeded(self) -> bool:
        return [each["code"] for each in JobDir(self._folder).by_rank(EXIT).values()] == [0] * self._job.num_tasks

    def _read_state(self) -> str | None:
        """Ask squeue for the state; None if it gives no answer. submitit would use sacct, which needs a database."""
        if self._is_local:
            return self._job.state
        command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={self._job.job_id}"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        except subprocess.TimeoutExpired:
            return None
        if answer.returncode and "Invalid job id" not in answer.stderr:
            return None
        return answer.stdout.strip() or "GONE"


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the job that this command runs in, if any. The new job's srun would ask for that job's memory and GPUs."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(_SITE_VARIABLES)}
    with submitit.helpers.clean_env() if "SLURM_JOB_ID" in os.environ else contextlib.nullcontext():
        os.environ.update(kept)
        yield


def _executor(settings: Settings, folder: Path) -> submitit.Executor:
    engine = settings.engine
    per_node = engine.ranks // engine.nodes
    executor: submitit.Executor
    parameters: dict[str, Any]
    if engine.executor == "local":
        executor = submitit.LocalExecutor(folder, max_num_timeout=0)
        parameters = {"tasks_per_node": per_node, "timeout_min": engine.minutes}
    else:
        executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
        parameters = {
            "job_name": "trainprint",
            "nodes": engine.nodes,
            "ntasks_per_node": per_node,
            "cpus_per_task": settings.threads,
            "partition": engine.partition,
            "nodelist": engine.nodelist,
            "time": engine.minutes,
            # A requeued job would write a second trace for each rank.
            "additional_parameters": {"no_requeue": True}
            | {name: value for name, value in engine.sbatch.items() if value is not False},
        }
    parameters |= {"gpus_per_node": engine.gpus_per_node, "stderr_to_stdout": True, "signal_delay_s": 5}
    executor.update_parameters(**{name: value for name, value in parameters.items() if value is not None})
    return executor


def _task(folder: Path, local_ranks: int) -> None:
    task = submitit.JobEnvironment()
    if task.global_rank == 0 and task.name() == "slurm":
        JobDir(folder).post(NODELIST, os.environ["SLURM_JOB_NODELIST"])
    supervise(folder, task.global_rank, task.local_rank, local_ranks)
