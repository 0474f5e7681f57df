"""What happens as the script's interpreter starts. It imports neither torch nor NumPy before the script does."""

import atexit
import os
import sys
from collections.abc import Callable

from trainprint.attach.imports import call_after_import
from trainprint.core.plan import JOB_VARIABLE, Plan
from trainprint.recorder import determinism
from trainprint.recorder.sources import Sources


def attach() -> None:
    plan = Plan.load(os.environ[JOB_VARIABLE])
    sources = Sources(plan.folder, first_run_started=plan.first_run_started)
    sources.start(script_arguments=sys.orig_argv[1:])
    atexit.register(sources.stop)

    experiment = plan.experiment or {}
    sites = None
    if "varied_sites" in experiment:
        # Only audit needs this, so other runs do not load it.
        from trainprint.attach.sites import Sites

        sites = Sites(plan.folder, experiment["varied_sites"])

    def seed_numpy() -> None:
        determinism.seed_numpy(plan)
        if sites:
            sites.control_numpy_generators()

    def watch_torch() -> None:
        from trainprint.attach.script import ScriptRecording

        determinism.configure_torch(plan)
        ScriptRecording(plan, sources).install()
        if sites:
            sites.control_torch()
        if "num_workers" in experiment:
            from trainprint.attach.data_workers import impose_data_workers

            impose_data_workers(plan.folder, experiment["num_workers"])

    # Each generator is seeded before the script can reach it, so that a seed of the script's own wins.
    determinism.seed_python(plan)
    waiting: dict[str, Callable[[], None]] = {"torch": watch_torch, "numpy.random": seed_numpy}
    if sites:
        sites.control_python()
        waiting["numpy"] = sites.control_numpy_arrays
    call_after_import(waiting)
