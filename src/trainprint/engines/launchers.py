"""Starts a job's processes, where its settings say."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from trainprint.engines.processes import Launch
from trainprint.fingerprint.plan import Plan
from trainprint.settings import Settings

_ATTACH_FOLDER = Path(__file__).parent.parent / "attach" / "startup"
SCRIPT_LOG = "script.log"


def launch_workload(settings: Settings, plan: Plan, variables: dict[str, str]) -> Launch:
    """The processes load torch, then wait for their job."""
    folder = Path(plan.folder)
    command = [sys.executable, "-P", "-m", "trainprint.training.child", str(folder), "--end-with-parent"]
    return Launch(command, folder, variables, log="rank-0.log", hold_stdin=True)


def launch_script(settings: Settings, plan: Plan, variables: dict[str, str]) -> Launch:
    folder = Path(plan.folder)
    run_dir = folder / "run_dir"
    run_dir.mkdir()
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ATTACH_FOLDER), os.environ.get("PYTHONPATH")]))
    # After the user's own folders, so that `python` and `torchrun` are found where the environment is not activated.
    variables["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    command = [word.replace("{run_dir}", str(run_dir)) for word in settings.script]
    return Launch(command, folder, variables, log=SCRIPT_LOG)


def environment(plan: Plan, changes: Mapping[str, str | None]) -> dict[str, str]:
    """What must be set before a process starts."""
    variables = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    variables["PYTHONUNBUFFERED"] = "1"
    if plan.hash_seed is not None:
        variables["PYTHONHASHSEED"] = str(plan.hash_seed)
    if plan.threads is not None:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(plan.threads))
    if plan.deterministic_algorithms:
        variables.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return variables
