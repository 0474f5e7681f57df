"""One small model, trained again and again from the same start, under the real recorder and an injector."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import torch

from trainprint.core.plan import Plan
from trainprint.core.platform import Platform
from trainprint.core.settings import Settings
from trainprint.ingest.memory import MemoryTrace, ingest_in_memory
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.sink import MemorySink
from trainprint.selftest.faults import STEPS
from trainprint.selftest.injector import Injector
from trainprint.selftest.oracle import Oracle, Row
from trainprint.store.records import Run, new_id
from trainprint.training.child import build_workload
from trainprint.training.loop import Training
from trainprint.training.parallelism import Parallelism
from trainprint.workloads.base import Batch


@dataclass(frozen=True)
class Trained:
    recorded: MemoryTrace
    rows: list[Row]


class Subject:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._training = training = Training(settings, build_workload(settings), None, Parallelism())
        model = training.model
        self._initial = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
        self._batches = [training.samples.take(training.positions(step + 1)) for step in range(STEPS)]
        self._oracle = Oracle(model)

    def train(self, injector: Injector) -> Trained:
        training, settings = self._training, self._settings
        for tensor, initial in self._initial:
            tensor.data.copy_(initial)
        training.optimizer = optimizer = training.workload.build_optimizer(training.model)
        torch.manual_seed(settings.seed)
        self._oracle.rows = []
        sink = MemorySink()
        recorder = training.build_recorder(Plan(folder=""), sink, {})
        hooks = Hooks(recorder)
        hooks.install()
        try:
            for step in range(1, STEPS + 1):
                self._step(step, optimizer, injector, recorder)
            recorder.close("complete")
        except (RuntimeError, IndexError) as error:
            if not injector.changed_bits:
                raise
            recorder.close("crashed", str(error))
        finally:
            hooks.remove()
            optimizer.zero_grad()
        draft = Run(
            new_id(), settings.name, settings.node, datetime.now(UTC), "complete", settings.identity(), Platform()
        )
        return Trained(ingest_in_memory(sink, draft), self._oracle.rows)

    def _step(self, step: int, optimizer: torch.optim.Optimizer, injector: Injector, recorder: Recorder) -> None:
        training, oracle, model = self._training, self._oracle, self._training.model
        oracle.step = step
        recorder.use_model(recorder.models.known[0])
        batch = self._batch(step)
        injector.write("input", step, [*batch.inputs.values(), *batch.inputs.values(), batch.target])
        if injector.strikes_early:
            strike_state(injector, step, optimizer)
        oracle.see("input", batch.inputs.items())
        with training.precision.scope():
            with training.precision.autocast(), injector.watching("forward", step):
                loss = training.workload.loss(model(**batch.inputs), batch)
            oracle.see("input", [("target", batch.target)])
            oracle.see("loss", [("loss", loss)])
            with injector.watching("backward", step):
                loss.backward()
            parameters = list(model.named_parameters())
            gradients = {name: each.grad for name, each in reversed(parameters) if each.grad is not None}
            injector.write("gradient", step, list(gradients.values()))
            oracle.see("gradient", gradients.items())
            optimizer.step()
        optimizer.zero_grad()
        if not injector.strikes_early:
            strike_state(injector, step, optimizer)
        oracle.see("weight", parameters)
        oracle.see("buffer", model.named_buffers())
        states = [(name, optimizer.state.get(each, {})) for name, each in parameters]
        oracle.see("optimizer", [(f"{name}.{key}", value) for name, state in states for key, value in state.items()])
        recorder.end_step(loss.detach())

    def _batch(self, step: int) -> Batch:
        batch = self._batches[step - 1]
        inputs = {name: tensor.clone() for name, tensor in batch.inputs.items()}
        return replace(batch, inputs=inputs, target=batch.target.clone()).to(self._training.device)


def strike_state(injector: Injector, step: int, optimizer: torch.optim.Optimizer) -> None:
    injector.write("weight", step, [each for group in optimizer.param_groups for each in group["params"]])
    # The count of steps is the host's, and a wrong one is an error of Python's arithmetic.
    moments = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
    injector.write("optimizer", step, moments)
