"""The process that trains a built-in workload: `python -m trainprint.training.child FOLDER [RANK_INFO]`."""

import faulthandler
import gc
import json
import os
import pkgutil
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainprint.core.errors import DeviceFaultError, EvidenceError, UsageError
from trainprint.core.job_dir import ANSWER, CAUSE, LOST_CONTACT, ROLL_CALL, JobDir, RankInfo
from trainprint.core.plan import Plan
from trainprint.recorder.sink import Summary
from trainprint.recorder.sources import Sources
from trainprint.recorder.spool import Spool

if TYPE_CHECKING:
    from trainprint.core.settings import Settings
    from trainprint.training.parallelism import Parallelism
    from trainprint.workloads.base import Workload

_ROLL_CALL_POLL_SECONDS = 0.5
_LOST_CONTACT_DELAY_SECONDS = 5


def main(folder: Path, rank_info: RankInfo | None, *, runs_again: bool = False) -> int:
    """Train the job in `folder`, and return the exit status. With `runs_again`, this process may train another."""
    # The collector would spend a fifth of these imports walking objects that all stay.
    gc.disable()
    import numpy.random  # noqa: F401
    import torch
    import torch._dynamo

    from trainprint.recorder import determinism
    from trainprint.recorder.hooks import Hooks
    from trainprint.recorder.operators import trace_operators
    from trainprint.sketches.alterations import alter_process
    from trainprint.sketches.sketcher import Sketcher
    from trainprint.store import parquet
    from trainprint.training.devices import is_hardware_error
    from trainprint.training.group import describe_lost_contact, is_lost_contact
    from trainprint.training.job import DATA_FILE, Job
    from trainprint.training.loop import Training
    from trainprint.training.probing import Probing

    job = Job.wait_for(folder)
    plan = Plan.load(folder)
    parallelism = build_parallelism(job.settings, rank_info, JobDir(folder))
    if rank_info:
        threading.Thread(target=_answer_roll_call, args=(JobDir(folder), parallelism), daemon=True).start()
    # This process has its rank from its arguments, also where the command itself runs under torchrun.
    os.environ.pop("TORCHELASTIC_RUN_ID", None)
    for impose in (determinism.seed_python, determinism.seed_numpy, determinism.configure_torch):
        impose(replace(plan, seed=job.settings.seed + parallelism.rank_info.rank))
    # No built-in workload reads memory before writing it, and filling it would be timed as training.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if plan.sketches:
        alter_process(plan)
    recorder = None
    try:
        if job.settings.is_probe:
            probing = Probing(job.settings, plan, parallelism)
            recorder = probing.build_recorder(Spool(folder))
            gc.enable()
            probing.run(recorder)
            recorder.close("complete")
            parallelism.disconnect()
            return 0
        sources = _watch_users_code(job.settings, plan)
        workload = build_workload(job.settings)
        prepared = parquet.decode((folder / DATA_FILE).read_bytes(), "the prepared data") if job.data_hash else None
        training = Training(job.settings, workload, prepared, parallelism)
        # An edit to a user's own workload changes the platform, even if its revision stays the same.
        users_code = sources.describe()[0] if sources else {}
        recorder = training.build_recorder(plan, Spool(folder), {"data": job.data_hash, **users_code}, sources)
        hooks = Hooks(recorder)
        trace_operators(recorder, hooks)
        if plan.sketches:
            owns_weights = job.settings.engine.name != "ps" or parallelism.is_server
            recorder.observer = Sketcher(recorder, owns_weights=owns_weights)
        hooks.install()
        if not runs_again:
            gc.freeze()
        gc.enable()
        training.run(recorder, hooks)
        recorder.close("complete")
        hooks.remove()
        parallelism.disconnect()
    except Exception as error:
        if rank_info and is_lost_contact(error):
            # The parent must see the rank that really failed exit first, so that it names that rank.
            traceback.print_exc()
            JobDir(folder).post_for(rank_info.rank, CAUSE, describe_lost_contact(error, rank_info))
            time.sleep(_LOST_CONTACT_DELAY_SECONDS)
            return LOST_CONTACT
        status, message = _failure(error)
        fault = message.partition("\n")[0] if is_hardware_error(error) else None
        fault = message if isinstance(error, DeviceFaultError) else fault
        if recorder and recorder.started:
            recorder.summary.device_fault = recorder.summary.device_fault or fault
            # Closing touches the device, which may hang or fail again.
            recorder.save_summary()
            recorder.close(status, message)
        else:
            own = parallelism.rank_info
            summary = Summary(own.rank, own.ranks, host=own.node, status=status, error=message, device_fault=fault)
            if fault and ":" in job.settings.device:
                summary.device = {"name": job.settings.device}
            Spool(folder).save(summary)
        return 1
    return 0


def build_parallelism(settings: "Settings", rank_info: RankInfo | None, job_dir: JobDir) -> "Parallelism":
    from trainprint.training.group import DataParallel
    from trainprint.training.parallelism import Parallelism
    from trainprint.training.parameter_server import Server, Worker

    if rank_info is None:
        return Parallelism()
    if settings.engine.name != "ps":
        return DataParallel(rank_info, settings, job_dir)
    return (Worker if rank_info.rank < settings.engine.trainers else Server)(rank_info, settings, job_dir)


def build_workload(settings: "Settings") -> "Workload":
    from trainprint.core.validation import validated
    from trainprint.workloads.base import Workload

    described = settings.workload
    assert described is not None
    if settings.config_dir:
        sys.path[:0] = [str(settings.config_dir), str(settings.config_dir / "workload")]
    try:
        kind = pkgutil.resolve_name(described.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot load the workload's _target_ '{described.target}': {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Workload)):
        raise UsageError(f"the _target_ '{described.target}' is not a subclass of trainprint.workloads.base.Workload")
    return validated(kind, "workload", described.options)


def _watch_users_code(settings: "Settings", plan: Plan) -> Sources | None:
    """Begin to note what a user's own workload reads. Return None for a built-in one."""
    assert settings.workload is not None
    if settings.workload.target.startswith("trainprint."):
        return None
    folders = [str(settings.config_dir)] if settings.config_dir else []
    sources = Sources(plan.folder, first_run_started=plan.first_run_started, users_folders=folders)
    sources.start()
    return sources


def _failure(error: Exception) -> tuple[str, str]:
    if isinstance(error, UsageError):
        return "refused", str(error)
    if isinstance(error, EvidenceError):
        print(error, file=sys.stderr)
        return "crashed" if isinstance(error, DeviceFaultError) else "unavailable", str(error)
    traceback.print_exc()
    return "crashed", f"{type(error).__name__}: {error}"[:2000]


def _answer_roll_call(job_dir: JobDir, parallelism: "Parallelism") -> None:
    while not job_dir.is_stopped():
        if job_dir.has(ROLL_CALL):
            print("The job hangs. This rank is at:", file=sys.stderr, flush=True)
            traceback.print_stack(sys._current_frames()[threading.main_thread().ident or 0])
            rank_info = parallelism.rank_info
            job_dir.post_for(rank_info.rank, ANSWER, {"node": rank_info.node, "progress": parallelism.progress()})
            return
        time.sleep(_ROLL_CALL_POLL_SECONDS)


def end_with_parent() -> None:
    """Exit when standard input closes. The parent holds it open, so this works even if the parent is killed."""
    while os.read(0, 1):
        pass
    os._exit(1)


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=end_with_parent, daemon=True).start()
    code = main(Path(sys.argv[1]), RankInfo(**json.loads(sys.argv[2])) if sys.argv[2:] else None)
    sys.stdout.flush()
    sys.stderr.flush()
    # Skip the half second that tearing torch down takes. Everything is on disk already.
    os._exit(code)
