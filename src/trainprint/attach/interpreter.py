"""What happens as the script's interpreter starts. It imports neither torch nor NumPy before the script does."""

import atexit
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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
    for name in [name for name in waiting if name in sys.modules]:
        waiting.pop(name)()
    sys.meta_path.insert(0, _AfterImport(waiting))


class _AfterImport:
    """A finder that finds nothing itself, and calls back once a module has been imported."""

    def __init__(self, waiting: dict[str, Callable[[], None]]) -> None:
        self._waiting = waiting
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and (callback := self._waiting.pop(name, None)):
                callback()

        loader.exec_module = execute_then_call
        return spec
