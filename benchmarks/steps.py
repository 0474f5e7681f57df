"""Bare, recorded and traced steps of a built-in workload, in this process and on any device."""

from functools import partial
from typing import Any

import torch

from benchmarks.ratios import Spread, interleaved, ratio, spread
from benchmarks.without_hydra import workload_settings
from trainprint.core.plan import Plan
from trainprint.datasets.prepare import DataRequest, prepare
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.operators import trace_operators
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.spool import Spool
from trainprint.training.child import build_workload
from trainprint.training.loop import Training
from trainprint.training.parallelism import Parallelism

CHECK_FREQUENCY = 20


class Steps:
    """The same batch at every step, and nothing that waits for the device until the last step has been queued."""

    def __init__(self, folder: str, name: str, **changes: Any) -> None:
        settings = workload_settings(name, **{"device": "cpu", **changes})
        reads, options = settings.workload.reads, settings.workload.options
        prepared = reads and prepare(DataRequest(reads, options=options))
        self._folder, self.training = folder, Training(settings, build_workload(settings), prepared, Parallelism())
        self._batch = self.training.samples.take(self.training.positions(1)).to(self.training.device)
        self.take(1)
        self.training.precision.verify()

    def recorder(self, *, as_users_loop: bool = True, **plan: Any) -> Recorder:
        """A user's loop is also watched for findings that a built-in workload cannot have."""
        whole_plan = Plan(self._folder, **{"check_frequency": CHECK_FREQUENCY, **plan})
        recorder = Recorder(whole_plan, Spool(self._folder), PlatformReader(has_users_loop=as_users_loop))
        recorder.models.adopt(self.training.model)
        recorder.optimizers = [self.training.optimizer]
        return recorder

    def take(self, count: int, recorder: Recorder | None = None) -> None:
        if recorder:
            trace_operators(recorder, hooks := Hooks(recorder))
            hooks.install()
        for _ in range(count):
            _, loss = self.training.step(self._batch)
            self.training.optimizer.zero_grad()
            if recorder:
                recorder.end_step(loss)
        if recorder:
            hooks.remove()
        if self.training.device.type != "cpu":
            torch.accelerator.synchronize(self.training.device)

    def take_traced(self) -> None:
        self.take(1, self.recorder(as_users_loop=False, kinds=["loss"], operators={"step": 1}))

    def recording_cost(self, rounds: int, count: int = CHECK_FREQUENCY) -> tuple[float, Spread, Spread]:
        """Return a bare step's milliseconds, and a recorded one's ratio to it: as a built-in and as a user's loop."""
        rivals = {
            "bare": partial(self.take, count),
            "built-in": partial(self.take, count, self.recorder(as_users_loop=False)),
            "user's": partial(self.take, count, self.recorder()),
        }
        seconds = interleaved(rivals, rounds)
        bare = seconds["bare"]
        return spread(bare).median * 1000 / count, ratio(seconds["built-in"], bare), ratio(seconds["user's"], bare)

    def tracing_cost(self, rounds: int) -> Spread:
        seconds = interleaved({"bare": partial(self.take, 1), "traced": self.take_traced}, rounds)
        return ratio(seconds["traced"], seconds["bare"])


def be_strict() -> None:
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
