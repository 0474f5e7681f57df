"""Records a training step by step. hooks.py tells it what the training does."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainprint.core.places import WHOLE_MODEL
from trainprint.core.plan import COMPILED_NOTE, Plan
from trainprint.digests.kernel_choice import PROBLEMS, Failure
from trainprint.digests.value import DIGEST_BYTES
from trainprint.metrics.meters import peak_device_memory, peak_host_memory
from trainprint.recorder import torch_internals
from trainprint.recorder.blocks import Block, Keys, Line
from trainprint.recorder.clocks import DeviceClock, HostClock
from trainprint.recorder.faults import FaultPlanter
from trainprint.recorder.final_state import final_state
from trainprint.recorder.flags import FlagWatch
from trainprint.recorder.generators import generator_digests
from trainprint.recorder.losses import StepLosses, as_tensors
from trainprint.recorder.names import Model, Models, Named
from trainprint.recorder.nccl_fields import card_number
from trainprint.recorder.nesting import named_arguments, tensors_in
from trainprint.recorder.observers import Observer, StepListener
from trainprint.recorder.platform import PlatformReader, describe_device
from trainprint.recorder.sink import Sink, Summary
from trainprint.recorder.state import StateReader
from trainprint.recorder.stats import any_nonfinite
from trainprint.recorder.watches.watches import Watches

_MAX_BUFFERED_ROWS = 1 << 16


class Recorder:
    """Records one process. Call `start`, then `end_step` after each step, and then `close`."""

    def __init__(self, plan: Plan, sink: Sink, platform: PlatformReader) -> None:
        self.plan = plan
        self.models = Models()
        self.optimizers: list[Optimizer] = []
        """Those whose state is recorded at the end of the step."""
        self.summary = Summary(first_step=plan.first_step, last_step=plan.first_step - 1, planned_steps=plan.last_step)
        self.flags = FlagWatch()
        self.watches = Watches(self.summary.facts, plan, has_users_loop=platform.has_users_loop)
        self.listener: StepListener | None = None
        self.observer: Observer | None = None
        self.clock = HostClock()
        self.is_capturing = False
        """A CUDA graph is being captured, so nothing may be read."""
        self.started = False
        self.closed = False
        self._sink, self._platform = sink, platform
        self._keys = Keys()
        self._state = StateReader(self.models)
        self._fault = FaultPlanter(plan.fault) if plan.fault else None
        self._in_play: dict[Model, nn.Module | None] = {}
        self._last_state: tuple[list[Model], list[Optimizer]] = ([], [])
        self._losses = StepLosses()
        self._held: list[Block] = []
        self._loss_row: int | None = None
        self._timed_steps = 0
        self._unwritten: deque[Callable[[], Line]] = deque()
        """The blocks whose results may still be on the device, oldest first."""
        self._device = torch.device("cpu")
        self._initial: Block | None = self._open(plan.first_step - 1, always=True)
        self._step = self._open(plan.first_step)
        self.block = self._step
        """Where rows go now: the step's block, or that of an evaluation after the step before."""

    @property
    def step(self) -> int:
        """The number of the step that is under way."""
        return self._step.step

    def start(self, tensors: Iterable[torch.Tensor]) -> None:
        """Begin the trace. `tensors` are some of the training's own, and show which device it uses."""
        self.started = True
        self._device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), self._device)
        summary = self.summary
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            summary.rank, summary.world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        elif "TORCHELASTIC_RUN_ID" in os.environ and summary.local_ranks:
            summary.rank, summary.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if self._fault and not self._fault.is_for(summary.rank):
            self._fault = None
        summary.device = describe_device(self._device).to_json()
        if self._device.type == "cuda" and summary.world_size > 1:
            summary.card = card_number(self._device)
        self._initial_generators = generator_digests(self._device)
        self._describe()
        self.clock = HostClock() if self._device.type in ("cpu", "meta") else DeviceClock(self._device)
        self._begin_step()

    def note(self, text: str) -> None:
        if text not in self.summary.notes:
            self.summary.notes.append(text)

    def add(self, kind: str, name: str, tensor: torch.Tensor) -> None:
        with self.clock:
            if self._fault:
                self._fault.offer(self.block.step, kind, [(name, tensor)])
            self.block.add(kind, name, tensor)
            if kind == "input" and self.block is self._step:
                self.watches.see_input(name, tensor)

    def use_model(self, model: Model) -> None:
        """Include a model in this step. Its first use records its initial weights."""
        self._in_play[model] = model.root()
        if model.started:
            return
        model.started = True
        parameters = model.parameters()
        if not self.started:
            self.start(tensor for _, tensor in parameters)
        with self.clock:
            if self.observer:
                self.observer.model_begins(model)
            self._add_many(self._initial or self._step, "weight", parameters)
            self._add_many(self._initial or self._step, "buffer", model.buffers())

    def enter_model(
        self, model: Model, name: str, evaluating: bool, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.use_model(model)
        self.flags.look()
        # An evaluation belongs to the step before it, so that a run resumed from there lines up with this one.
        if evaluating and model.trained and not self._step.ids and self._initial is None:
            if self.block is self._step:
                self.block = self._open(self._step.step - 1)
        else:
            self._end_evaluation()
        if len(self.block.ids) > _MAX_BUFFERED_ROWS:
            self._write(self.block)
            self._loss_row = None
        if self.watches.renewal.is_watching and not evaluating:
            self.watches.renewal.see_inputs([*args, *kwargs.values()])
        for argument, tensor in named_arguments(name, args, kwargs):
            # What autograd has seen was computed here, so a difference in it is no difference in the data.
            self.add("input" if tensor.grad_fn is None else "activation", argument, tensor)

    def add_output(self, name: str, output: Any) -> None:
        name = name or WHOLE_MODEL
        if isinstance(output, torch.Tensor):
            self.add("activation", name, output)
        else:
            for position, (path, tensor) in enumerate(tensors_in(output)):
                self.add("activation", name + path if position else name, tensor)

    def observe(self, call: Callable[..., None], *args: Any) -> None:
        """Call a method of the observer or of a watch, and keep its time out of the step's."""
        with self.clock:
            call(*args)

    def before_backward(self, losses: list[torch.Tensor], *, record_losses: bool) -> None:
        if not self.started:
            self.start(losses)
        self._end_evaluation()
        for loss in losses:
            for target in torch_internals.loss_targets(loss):
                self.add("input" if target.grad_fn is None else "activation", "target", target)
        self.flags.look()
        self.observe(self.watches.backward_begins, self.step, self._in_play)
        self._loss_row = len(self.block.ids)
        if record_losses:
            if self._losses.values and self._gradients_were_cleared():
                self._losses.values.clear()
            self._add_losses([("loss", loss) for loss in losses])

    def after_backward(self) -> None:
        self.observe(self.watches.backward_ends, self.step, self._in_play)
        # A crash in the rest of this step then loses none of the last one.
        if self._unwritten and self.clock.has_device_caught_up():
            self.observe(self._flush)

    def after_replay(self, inputs: Named, losses: list[torch.Tensor], *, record_losses: bool) -> None:
        """Record what a graph that holds a backward pass has read and computed."""
        if not self.started:
            self.start(losses)
        self._end_evaluation()
        for name, tensor in inputs:
            self.add("input", name, tensor)
        self._loss_row = len(self.block.ids)
        if record_losses:
            self._add_losses([("loss", loss) for loss in losses])

    def after_update(self, optimizer: Optimizer, *, is_skipped: bool = False) -> None:
        self.observe(self.watches.optimizer_ends, self.step, optimizer, self._in_play, is_skipped)

    def add_gradients(self, optimizer: Optimizer) -> None:
        with self.clock:
            models, named = self._state.parameters_of(optimizer)
        if not self.started:
            self.start(tensor for _, tensor in named)
        with self.clock:
            self._end_evaluation()
            for model in models:
                model.trained = True
                self.use_model(model)
            if self._initial:
                self._add_many(self._initial, "weight", self._state.loose_parameters([optimizer]))
                self._add_many(self._initial, "optimizer", self._state.optimizer_state([optimizer]))
            self._add_gradients(self._step, optimizer, named)

    def hold_gradients(self, updater: Optimizer) -> None:
        """Digest the gradients of a loop that may update its weights by hand. Only `end_manual_step` records them."""
        with self.clock:
            self._held = [self._open(self._step.step)]
            if self._initial:
                self._held.insert(0, self._open(self._initial.step, always=True))
                self._add_many(self._held[0], "weight", self._state.loose_parameters([updater]))
            self._add_gradients(self._held[-1], updater, self._state.parameters_of(updater)[1])

    def end_manual_step(self, updater: Optimizer) -> None:
        for model in self._state.parameters_of(updater)[0]:
            model.trained = True
            self.use_model(model)
        held, self._held = self._held, []
        for block in sorted([self._step, *held], key=lambda block: block.step):
            self._write(block)
        self._loss_row, self.optimizers = None, [updater]
        self.after_update(updater)
        self.end_step()

    def end_step(self, loss: Any = None) -> None:
        """Record the state and write the step. Its time is that since the last step, less the recorder's own."""
        if not self.started:
            self.start(())
        read_time = self.clock.stop()
        self._end_evaluation()
        block = self._step
        if self.listener:
            self.listener.step_ends(block.step)
        first_loss_row = len(block.ids)
        if loss is not None:
            self._add_losses([(f"loss{path}", tensor) for path, tensor in tensors_in(as_tensors(loss))])
        # The caller names its loss after the optimizer has run; the trace has it where it was computed.
        moved = None if self._loss_row is None else (first_loss_row, len(block.ids), self._loss_row)
        self._last_state = (list(self._in_play), list(self.optimizers))
        self._add_state(block)
        if self.observer:
            self.observer.step_ends(block.step)
        self.flags.end_step()
        if len(self.flags.relaxed) > len(self.summary.context.get("relaxed_flags", ())):
            self.summary.context["relaxed_flags"] = sorted(self.flags.relaxed)
            self.save_summary()
        read_loss = self._losses.take(is_named=loss is not None)
        finish_watches = self.watches.step_ends(block.step, self._in_play)
        generators = {"rng": generator_digests(self._device)} if "rng" in block.kinds else {}

        def outcome() -> Line:
            line: Line = {"loss": read_loss(), "time_ms": read_time(), **generators}
            return line | {"settings": changes} if (changes := finish_watches(line["loss"])) else line

        self.clock.all_launched()
        self._write(block, outcome, moved)
        self.summary.last_step = block.step
        self._timed_steps += 1
        if block.step == self.plan.first_step:
            self._flush()
            self._describe()
        elif self._timed_steps.bit_count() == 1:
            # A snapshot, or a run that is killed, then has the findings of at least half its steps.
            self.save_summary()
        self.block = self._step = self._open(block.step + 1)
        self._in_play, self._loss_row = {}, None
        self._begin_step()

    def add_final_state(self, models: Sequence[Model]) -> None:
        """Keep the state that the training leaves behind. The recorder's own models come before `models`."""
        if self.closed or not self._timed_steps or "weight" not in self.plan.kinds:
            return
        trained = [model for model in (*self._last_state[0], *models) if model.trained]
        loose = self._state.loose_parameters(self._last_state[1])
        self.summary.final_state = final_state(self.summary.last_step, [*trained, *models], loose)
        # A model that was never trained may be one that was never initialised either.
        weights = [*(pair for model in trained for pair in model.parameters()), *loose]
        self.summary.nonfinite_weights |= any_nonfinite(tensor for _, tensor in weights)

    def save_summary(self) -> None:
        """Call this after adding to the summary what must outlive a crash."""
        self._sink.save(self.summary)

    def report_training_in_fork(self) -> None:
        self._sink.save(Summary(self.summary.rank, self.summary.world_size, is_unseen_fork=True))

    def close(self, status: str, error: str | None = None) -> None:
        if self.closed or not self.started:
            return
        self.closed = True
        summary = self.summary
        self.watches.close()
        if self.listener:
            self.listener.step_ends(self._step.step)
        try:
            self._flush()
            self.watches.step_breaks_off(self.step)
            self._end_evaluation()
            if status == "complete" and self._timed_steps:
                self._add_final_stats()
            self._write(self._step)
            self._flush()
            if self.observer:
                self.observer.close()
        except RuntimeError:
            # The device that failed the training may fail this too. The steps before are written.
            if status == "complete":
                raise
        if torch_internals.anything_was_compiled():
            self.note(COMPILED_NOTE)
        if self._keys.unreadable:
            self.note(f"Left out, as they held no readable bits: {', '.join(sorted(self._keys.unreadable)[:8])}.")
        summary.status, summary.error = status, error
        self._report_kernel_problems()
        summary.metrics |= {
            "fingerprint_time_mean_ms": self.clock.recording_ms / self._timed_steps if self._timed_steps else None,
            "peak_host_memory_bytes": peak_host_memory(),
            "peak_device_memory_bytes": peak_device_memory(self._device),
        }
        if self._fault:
            summary.fault_problem = self._fault.problem()
        summary.platform |= self._platform.of_training(self.optimizers)
        summary.context |= self._platform.context
        self._sink.save(summary)
        self._sink.close()

    def _open(self, step: int, *, always: bool = False) -> Block:
        plan = self.plan
        recorded = always or step % plan.every == 0 or step == plan.last_step
        with_stats = step == plan.last_step or (step % plan.check_frequency == 0 and not always)
        if plan.measured_steps:
            with_stats |= plan.measured_steps[0] <= step <= plan.measured_steps[1]
        return Block(step, self._keys, kinds=frozenset(plan.kinds if recorded else ()), with_stats=with_stats)

    def _begin_step(self) -> None:
        if self.listener:
            self.listener.step_begins(self._step.step)
        self.clock.start(self._step.kinds, with_stats=self._step.with_stats)

    def _add_gradients(self, block: Block, optimizer: Optimizer, parameters: Named) -> None:
        self._add_many(block, "gradient", _gradients(parameters))
        self.watches.see_gradients(self.step, optimizer, parameters)
        if self.observer:
            self.observer.see_gradients(optimizer, parameters)

    def _add_many(self, block: Block, kind: str, named: Named) -> None:
        if self._fault:
            self._fault.offer(block.step, kind, named)
        block.add_many(kind, named)

    def _add_losses(self, named: Named) -> None:
        for name, loss in named:
            self.add("loss", name, loss)
            self._losses.add(loss)

    def _gradients_were_cleared(self) -> bool:
        """Say whether the step starts over, as in L-BFGS or SAM. A sharded parameter hides its gradient until later."""
        parameters = [parameter for model in self._in_play for _, parameter in model.parameters()]
        return bool(parameters) and all(type(each) is nn.Parameter and each.grad is None for each in parameters)

    def _add_state(self, block: Block) -> None:
        if block.kinds or self._fault:
            for kind, named in self._state.everything(*self._last_state):
                self._add_many(block, kind, named)

    def _add_final_stats(self) -> None:
        """Give the last step its norms and non-finite counts, even if it was not known to be the last."""
        last = self._open(self.summary.last_step)
        if last.with_stats and "weight" in last.kinds:
            return
        final = Block(last.step, self._keys, kinds=frozenset(self.plan.kinds), with_stats=True)
        for kind, named in self._state.everything(*self._last_state):
            final.add_many(kind, named)
            if kind == "weight" and kind not in final.kinds:
                self.summary.nonfinite_weights |= any_nonfinite(tensor for _, tensor in named)
        if not last.kinds:
            self._write(final)
            return
        line = final.drain()
        digests = bytes.fromhex(line["digests"])
        self.summary.final_stats = [
            [line["ids"][row], digests[row * DIGEST_BYTES : (row + 1) * DIGEST_BYTES].hex(), *size]
            for row, *size in line.get("sizes", ())
        ]

    def _end_evaluation(self) -> None:
        if self.block is not self._step:
            self._write(self.block)
            self.block = self._step

    def _write(
        self, block: Block, more: Callable[[], Line] | None = None, moved: tuple[int, int, int] | None = None
    ) -> None:
        """Write a block. In a user's loop on an accelerator the newest one waits, so that the host can run ahead."""
        if initial := self._initial:
            self._initial = None
            self._write(initial, (lambda: {"rng": self._initial_generators}) if "rng" in initial.kinds else None)
        if block.ids or more:
            read_rows, keys, step = block.take(moved), self._keys.take_unwritten(), block.step
            # The step stands last, where the parent finds it without reading the line.
            self._unwritten.append(lambda: {**read_rows(), "keys": keys, **(more() if more else {}), "step": step})
            self._flush(keep=int(isinstance(self.clock, DeviceClock) and self._platform.has_users_loop))

    def _flush(self, keep: int = 0) -> None:
        while len(self._unwritten) > keep:
            self._sink.append(self._unwritten.popleft()())

    def _describe(self) -> None:
        self.summary.platform = self._platform.read(self._device, self.optimizers, self.summary.world_size)
        self.summary.context |= self._platform.context
        self._report_kernel_problems()
        self._sink.save(self.summary)

    def _report_kernel_problems(self) -> None:
        for problem in PROBLEMS.values():
            if problem.failure is Failure.FAULTY_DEVICE:
                self.summary.device_fault = self.summary.device_fault or problem.message
            elif problem.failure is Failure.UNAVAILABLE:
                self.note(problem.message)
            elif self.summary.status == "complete":
                self.summary.status, self.summary.error = "incomplete", problem.message


def _gradients(parameters: Named) -> Named:
    """List the gradients in the order of the backward pass."""
    return [(name, gradient) for name, tensor in reversed(parameters) if (gradient := tensor.grad) is not None]
