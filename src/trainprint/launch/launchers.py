"""Starts a job's processes with the launcher that its settings choose."""

import os
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from trainprint.attach.variables import attaching_variables
from trainprint.core import nccl
from trainprint.core.errors import UsageError
from trainprint.core.job_dir import LAYOUT, JobDir, Layout
from trainprint.core.plan import NUMERIC_VARIABLES, Plan
from trainprint.core.settings import Settings
from trainprint.launch.mpi import mpirun_command
from trainprint.launch.processes import SCRIPT_GRACE_SECONDS, Launch
from trainprint.launch.rank_supervisor import child_command, supervisor_command
from trainprint.launch.ranks import LAUNCHER_LOG, Launcher

SCRIPT_LOG = "script.log"
Changes = Mapping[str, str | None]
"""Environment variables to set. None unsets one."""


def make_folder(settings: Settings, *, is_local: bool) -> Path:
    """Create the job's folder. If ranks run on other hosts, it goes where they can write to it too."""
    engine = settings.engine
    if is_local or not (engine.name == "slurm" or engine.hostfile):
        return Path(tempfile.mkdtemp(prefix="trainprint-"))
    parent = engine.folder or Path.cwd()
    try:
        return Path(tempfile.mkdtemp(prefix=".trainprint-", dir=parent))
    except OSError as error:
        raise UsageError(
            f"cannot write to {parent}: {error.strerror}. Set engine.folder to a folder that all nodes share."
        ) from error


def launch_single(plan: Plan, changes: Changes) -> Launch:
    """Start one training process, which loads torch and then waits for its job."""
    folder = Path(plan.folder)
    return Launch(child_command(folder), folder, environment(plan, changes), log="rank-0.log", hold_stdin=True)


def launch_ranks(settings: Settings, plan: Plan, changes: Changes) -> Launcher:
    """Start a supervisor for every rank, with Slurm, mpirun or torchrun."""
    engine, folder = settings.engine, Path(plan.folder)
    layout = _layout(settings, plan, changes)
    if engine.name == "slurm":
        from trainprint.launch.slurm import SlurmJob

        # A node's container may have this host's name and not its processes.
        JobDir(folder).post(LAYOUT, asdict(layout if engine.executor == "local" else replace(layout, parent=None)))
        return SlurmJob(settings, folder)
    JobDir(folder).post(LAYOUT, asdict(layout))
    if engine.name == "mpi":
        return Launch(mpirun_command(engine, folder), folder, os.environ, log=LAUNCHER_LOG, name="mpirun")
    return _launch_torchrun(folder, engine.ranks)


def launch_share(settings: Settings, plan: Plan, ranks: range, hosts: list[str]) -> Launch:
    """Start the supervisors of the ranks that this command runs as its part of a multi-node job."""
    folder = Path(plan.folder)
    shared = replace(_layout(settings, plan, {}), first_rank=ranks[0], hosts=hosts)
    JobDir(folder).post(LAYOUT, asdict(shared))
    if len(ranks) > 1:
        return _launch_torchrun(folder, len(ranks))
    return Launch(supervisor_command(folder, "none"), folder, os.environ, log=LAUNCHER_LOG, name="rank")


def _launch_torchrun(folder: Path, ranks: int) -> Launch:
    command = [sys.executable, "-P", "-m", "trainprint.launch.torchrun", str(folder), str(ranks)]
    # torchrun takes options from PET_ variables, which an outer launch may have set. It warns without a thread count.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    return Launch(command, folder, {"OMP_NUM_THREADS": "1", **variables}, log=LAUNCHER_LOG, name="torchrun")


def _layout(settings: Settings, plan: Plan, changes: Changes) -> Layout:
    # Not every launcher hands the environment on to other hosts.
    numeric = {name: os.environ[name] for name in NUMERIC_VARIABLES if name in os.environ}
    return Layout(
        ranks=settings.engine.ranks,
        host=socket.gethostname(),
        node=settings.node,
        variables=_imposed(plan, {**numeric, **changes}),
        parent=os.getpid(),
        rendezvous=settings.engine.rendezvous,
    )


def launch_script(settings: Settings, plan: Plan, variables: dict[str, str]) -> Launch:
    folder = Path(plan.folder)
    run_dir = folder / "run_dir"
    run_dir.mkdir()
    variables |= attaching_variables()
    command = [word.replace("{run_dir}", str(run_dir)) for word in settings.script]
    return Launch(command, folder, variables, log=SCRIPT_LOG, grace_seconds=SCRIPT_GRACE_SECONDS)


def environment(plan: Plan, changes: Changes) -> dict[str, str]:
    """Return the environment of a training process: this one's, with the changes and what the plan imposes."""
    return {name: value for name, value in _imposed(plan, {**os.environ, **changes}).items() if value is not None}


def _imposed(plan: Plan, given: Changes) -> dict[str, str | None]:
    variables = {**given, "PYTHONUNBUFFERED": "1"}
    if plan.hash_seed is not None:
        variables["PYTHONHASHSEED"] = str(plan.hash_seed)
    if plan.threads is not None:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(plan.threads))
    if plan.deterministic_algorithms:
        variables |= nccl.strict_variables(variables)
        if variables.get("CUBLAS_WORKSPACE_CONFIG") is None:
            variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return variables
