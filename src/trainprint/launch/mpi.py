"""Builds the mpirun command line, for Open MPI or MPICH."""

import os
import shutil
import subprocess
from pathlib import Path

from trainprint.core.engine_settings import EngineSettings
from trainprint.core.errors import UsageError
from trainprint.launch.rank_supervisor import supervisor_command

# Open MPI hands only its own variables to other hosts. These choose the network, and find its libraries.
_FORWARDED = ("NCCL_", "TORCH_NCCL_", "RCCL_", "GLOO_", "FI_", "UCX_", "LD_LIBRARY_PATH", "PYTHONPATH")


def mpirun_command(engine: EngineSettings, folder: Path) -> list[str]:
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        raise UsageError("engine=mpi needs mpirun, which is not on the PATH. Install Open MPI or MPICH.")
    if engine.hostfile and not engine.hostfile.is_file():
        raise UsageError(f"engine.hostfile={engine.hostfile} is not a file")
    if _is_open_mpi(mpirun):
        # By default it pins a rank to one core, whatever `threads` is, and refuses more ranks than cores.
        hosts = ["--hostfile", str(engine.hostfile)] if engine.hostfile else ["--oversubscribe"]
        variables = [word for name in sorted(os.environ) if name.startswith(_FORWARDED) for word in ("-x", name)]
        options = ["-n", str(engine.ranks), "--bind-to", "none", *hosts, *variables]
        return [mpirun, *options, *supervisor_command(folder, "openmpi")]
    hosts = ["-f", str(engine.hostfile)] if engine.hostfile else []
    return [mpirun, "-n", str(engine.ranks), *hosts, *supervisor_command(folder, "mpich")]


def _is_open_mpi(mpirun: str) -> bool:
    try:
        answer = subprocess.run(
            [mpirun, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot run {mpirun} --version: {error}") from error
    return any(mark in answer.stdout + answer.stderr for mark in ("Open MPI", "OpenRTE", "open-mpi"))
