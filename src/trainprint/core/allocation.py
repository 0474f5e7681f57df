"""Finds out whether this command is one of several tasks that torchrun, mpirun or srun started."""

import os
from contextlib import suppress
from dataclasses import dataclass

import psutil

from trainprint.core.errors import UsageError

_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
# Each launcher's variables for the rank, for the size, and for telling launches apart. The innermost comes first.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    ("mpirun", "PMI_RANK", "PMI_SIZE", ("I_MPI_HYDRA_UUID", *_SLURM_STEP)),
    # SLURM_NTASKS would not do: a batch script has it too, though the script runs only once.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", _SLURM_STEP),
)


@dataclass(frozen=True)
class Allocation:
    launcher: str
    task: int
    size: int
    name: str
    """A name that all its tasks share, and that no other running launch has."""


def find_allocation() -> Allocation | None:
    """Return the allocation that this command is in. A single task counts as none, since it is free to start ranks."""
    for launcher, task_variable, size_variable, naming in _LAUNCHERS:
        task, size = os.environ.get(task_variable), os.environ.get(size_variable)
        # Under srun --pty, only the first task has a shell.
        if task is None or size is None or (launcher == "srun" and "SLURM_PTY_PORT" in os.environ):
            continue
        if not (task.isdecimal() and size.isdecimal() and int(task) < int(size)):
            raise UsageError(f"{task_variable}={task} and {size_variable}={size} do not describe a task of {launcher}")
        names = [os.environ.get(variable, "") for variable in naming]
        if task_variable == "PMI_RANK":
            names.append(_hydra_control_port())
        return Allocation(launcher, int(task), int(size), " ".join(names)) if int(size) > 1 else None
    return None


def hydra_proxy() -> psutil.Process | None:
    """Return the process through which MPICH's mpirun started this one on this host, if it did."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if "--control-port" in ancestor.cmdline()[:-1]:
                return ancestor
    return None


def _hydra_control_port() -> str:
    """Return the address at which mpirun listens. It identifies an MPICH launch, which no variable does."""
    words = proxy.cmdline() if (proxy := hydra_proxy()) else []
    return words[words.index("--control-port") + 1] if words else ""
