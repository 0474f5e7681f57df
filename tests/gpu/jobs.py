"""Runs and judges jobs as `trainprint run` does, with the same processes, store and rules, but without its flows."""

import sys
import textwrap
from datetime import UTC, datetime

from benchmarks.without_hydra import workload_settings
from trainprint.core.node_names import local_node_name
from trainprint.core.settings import Settings
from trainprint.datasets.cache import prepared_data
from trainprint.launch.execution import Execution
from trainprint.launch.repeats import Resident
from trainprint.store.records import new_id
from trainprint.store.store import Store
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import judge_group
from trainprint.verdicts.policy import Policy


class Jobs:
    """Built-in workloads share one training process, as those of a soak do, since starting it takes seconds."""

    def __init__(self, device, folder):
        self.device, self.folder, self.store = device, folder, Store(folder / "store")
        (folder / "resident").mkdir()
        self._resident = Resident(folder / "resident")

    def close(self):
        self._resident.end()

    def workload(self, name, **changes):
        return workload_settings(name, **{"device": str(self.device), **changes})

    def script(self, name, source, *arguments, **changes):
        """The script finds its device's name in `sys.argv[1]`."""
        path = self.folder / f"{name}.py"
        path.write_text(textwrap.dedent(source))
        command = [sys.executable, str(path), str(self.device), *arguments]
        return Settings(workload=None, script=command, name=name, node=local_node_name(), **changes)

    def record(self, settings, rerun_of=None, variables={}):  # noqa: B006
        execution = Execution(settings, rerun_of=rerun_of, variables=variables)
        if settings.workload and settings.engine.name == "single" and not variables:
            execution._start = lambda: self._resident.submit(execution.plan)
        with execution:
            execution.train(prepared_data(settings, self.store, validate=lambda table: None), lambda *_: None)
            return execution.store(self.store)

    def run(self, settings):
        runs = [self.record(settings)]
        while True:
            attempt = Attempt(runs[0], runs[1:], can_rerun=True)
            (judged,) = judge_group(self.store, [attempt], Policy.of(settings), lambda node: {})
            if not judged.needs_rerun:
                return judged.to_check(new_id(), datetime.now(UTC))
            runs.append(self.record(settings, rerun_of=runs[0].run))
