"""Guards the training of one process: follows its steps, runs the sensors on some, and acts on what they find."""

import math
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from trainprint.core.errors import DeviceFaultError
from trainprint.core.guard_plan import GuardPlan
from trainprint.core.guard_result import Alarm
from trainprint.core.progress import announce
from trainprint.core.verdict import Verdict
from trainprint.digests.kernel_choice import host_kernel
from trainprint.guarding import mode_stack
from trainprint.guarding.checked_step import CheckedStep, Listener, Sighting
from trainprint.guarding.nonfinite import NonfiniteWatch, weights_of
from trainprint.guarding.peers import Peers
from trainprint.guarding.replicas import Replicas
from trainprint.guarding.reporter import Reporter
from trainprint.guarding.schedule import Kind, Schedule
from trainprint.recorder import torch_internals
from trainprint.recorder.step_hooks import StepHooks
from trainprint.recorder.torch_internals import never_compiled

F = TypeVar("F", bound=Callable[..., None])
_SHARE_FOR_GRADIENTS = 0.25
_SECONDS_BETWEEN_REPORTS = 10
_COMPILED = (
    "Left out: the kernels that torch.compile generates. Of compiled code, only its calls of libraries are replayed."
)


def _harmless(method: F) -> F:
    """An error of the guard's own turns the guard off, and never reaches the training."""

    @wraps(method)
    @never_compiled(callees=True)
    def call(guard: "Guard", *args: Any) -> None:
        try:
            if guard.active:
                method(guard, *args)
        except Exception as error:
            guard.turn_off(error)

    return cast(F, call)


class Guard(StepHooks):
    """Each optimizer step ends a step. In a training that has no optimizer, each backward pass does."""

    def __init__(
        self,
        plan: GuardPlan,
        *,
        on_alarm: Callable[[], None] = lambda: None,
        on_fault: Callable[[DeviceFaultError], object] | None = None,
        stop_with: Callable[[str], BaseException] = DeviceFaultError,
    ) -> None:
        super().__init__()
        self._plan, self._on_fault, self._stop_with = plan, on_fault, stop_with
        self._peers = Peers()
        self.reporter = Reporter(plan, self._peers, on_alarm)
        self._result, self._coverage = self.reporter.result, self.reporter.result.coverage
        self._schedule = Schedule(plan.budget, plan.every, self._peers)
        self._replicas = Replicas(self._peers, plan.node)
        self._nonfinite: NonfiniteWatch | None = NonfiniteWatch()
        self._checked: CheckedStep | None = None
        self._stranded: CheckedStep | None = None
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self.has_optimizer = self._has_trained = self._is_loss_scaled = False
        self._job_recomputes = True
        self._untold_fault: Alarm | None = None
        self._stop_reason: str | None = None
        self._written = -math.inf

    @property
    def _step(self) -> int:
        return self._coverage.steps + 1

    def install(self) -> None:
        super().install()
        self._wrap(TorchDispatchMode, "__exit__", partial(mode_stack.exit_around, own_type=CheckedStep))
        _INSTALLED.add(self)

    @_harmless
    def step_begins(self) -> None:
        if self._checked is None and self._step == self._schedule.next_step:
            # Loading the digest's kernel is no part of what a check costs.
            host_kernel()
            listener = Listener(lambda: self.phase, self._schedule.training_begins, self._see_mismatch, self.turn_off)
            self._checked = CheckedStep(
                listener,
                self._coverage,
                self._schedule.allowed_seconds,
                replays=self._schedule.next_kind is Kind.REPLAY,
                compares_recomputation=self._job_recomputes,
            )
            mode_stack.push(self._checked)

    def close(self) -> None:
        self._finish()
        self._drop_checked_step()
        if self._stranded:
            self._stranded.end()
        self._peers.leave()
        self.remove()

    def turn_off(self, error: Exception) -> None:
        if self.active:
            self.active = False
            if self._checked:
                self._checked.is_checking = False
            self._result.turned_off = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            announce(f"the guard is off from step {self._step:,}, and the job goes on. {self._result.turned_off}")
            self._peers.leave()
            with suppress(Exception):
                self.reporter.write()

    def after_fork(self) -> None:
        """A fork of a training is a data worker. An earlier fork may be a rank."""
        self._drop_checked_step()
        self._peers.has_joined = False
        self.active = self.active and not self._has_trained

    @never_compiled(callees=True)
    def _before_backward(self, tensors: Any) -> bool:
        if not self.active:
            self._drop_checked_step()
            return False
        if (
            torch_internals.graph_task_id() != -1
            or torch_internals.inside_functorch()
            or torch_internals.is_only_tracing()
        ):
            return False
        self._see_losses(tensors)
        return True

    @never_compiled(callees=True)
    def _after_backward(self) -> None:
        if not self.has_optimizer:
            self._gradients_are_ready(None)
            self._weights_are_updated(None, is_skipped=False)

    def _see_loss_scaling(self, scaler: torch.amp.GradScaler) -> None:
        self._is_loss_scaled = True

    def _watches_step(self, optimizer: Optimizer) -> bool:
        if self._stop_reason:
            raise self._stop_with(self._stop_reason)
        # An optimizer that steps in a gradient's hook steps once for each weight.
        self.has_optimizer = torch_internals.graph_task_id() == -1
        return self.active and self.has_optimizer and not torch_internals.is_only_tracing()

    @never_compiled(callees=True)
    def _gradients_are_ready(self, optimizer: Optimizer | None) -> None:
        self._watch_gradients(optimizer)
        if self._checked and self._plan.on_fault == "stop":
            self._meet("ready")
        self._act()

    def _weights_are_updated(self, optimizer: Optimizer | None, *, is_skipped: bool) -> None:
        self._end_step(optimizer)
        self._act()
        self.step_begins()

    def _act(self) -> None:
        """Tell the user's callback of a fault, or stop. Whatever is raised here is meant to reach the training."""
        fault, self._untold_fault = self._untold_fault, None
        if fault and self._on_fault:
            self._on_fault(DeviceFaultError(fault.reason))
        if self._stop_reason:
            # The hooks stay, so that a script which catches this cannot take another step.
            self._finish()
            self.active = False
            raise self._stop_with(self._stop_reason)

    @_harmless
    def _see_losses(self, tensors: Any) -> None:
        began, losses = perf_counter(), self._take_losses(tensors)
        self._training_begins(losses)
        if self._nonfinite:
            self._nonfinite.see_losses(losses)
        self._schedule.idle_seconds += perf_counter() - began

    def _training_begins(self, tensors: list[torch.Tensor]) -> None:
        self._peers.join()
        if not self._has_trained and tensors:
            self._has_trained, self.reporter.device = True, tensors[0].device
            self._schedule.training_begins()

    @_harmless
    def _watch_gradients(self, optimizer: Optimizer | None) -> None:
        began = perf_counter()
        if optimizer and not self._has_trained:
            self._training_begins(weights_of(optimizer))
        allowed = _SHARE_FOR_GRADIENTS * self._plan.budget * (self._schedule.step_seconds or 0)
        watched, self._is_loss_scaled = None if self._is_loss_scaled else optimizer, False
        if self._nonfinite and (
            found := self._nonfinite.see_step(self._step, watched, math.inf if self._checked else allowed)
        ):
            self._nonfinite = None
            self._raise(self.reporter.of_nonfinite(found))
        self._schedule.idle_seconds += perf_counter() - began

    @_harmless
    def _end_step(self, optimizer: Optimizer | None) -> None:
        if optimizer and self._optimizer() is not optimizer:
            self._optimizer = weakref.ref(optimizer)
        if checked := self._checked:
            self._end_checked_step(checked, optimizer)
        else:
            self._schedule.plain_step_ends()
            # A step that began in another process or thread cannot be checked.
            self._schedule.next_step += self._schedule.next_step == self._step
        self._coverage.steps += 1
        # A job that is killed leaves only what has been written.
        is_first_check = checked is not None and self._coverage.replayed_steps == 1
        if is_first_check or perf_counter() > self._written + _SECONDS_BETWEEN_REPORTS:
            self._write()

    def _end_checked_step(self, checked: CheckedStep, optimizer: Optimizer | None) -> None:
        began, step = perf_counter(), self._step
        if not checked.end():
            self._stranded = self._stranded or checked
        self._coverage.replayed_steps += self._schedule.next_kind is Kind.REPLAY
        if self._peers.has_joined:
            self._compare_replicas(optimizer)
        self._meet("updated")
        self._peers.forget_old_keys()
        if not self._result.alarms:
            self._result.last_clean_step = step
        if torch_internals.anything_was_compiled():
            self.reporter.note(_COMPILED)
        self._checked, self._job_recomputes = None, checked.has_seen_recomputation
        self._schedule.checked_step_ends(
            step, checked.seconds + perf_counter() - began, job_recomputes=self._job_recomputes
        )

    def _compare_replicas(self, optimizer: Optimizer | None) -> None:
        split = self._replicas.compare(self._step, weights_of(optimizer) if optimizer else [])
        self._coverage.replica_checks = self._replicas.comparisons
        # Weights that have parted stay apart, so only the first sight of it is news.
        if split and not any(alarm.verdict.position <= split.verdict.position for alarm in self._result.alarms):
            self._raise(self.reporter.of_split(self._step, split))

    def _see_mismatch(self, sighting: Sighting) -> None:
        verdict = sighting.mismatch.verdict
        if verdict is Verdict.CORRUPT and self._checked:
            # Confirming each further error of a faulty device would take ten executions.
            self._checked.is_checking = False
        if verdict is Verdict.CORRUPT or not self.reporter.has_raised(verdict):
            self._raise(self.reporter.of_operator(self._step, sighting), sighting.mismatch.save_reproducer)

    def _raise(self, alarm: Alarm, save_reproducer: Callable[[Path], None] | None = None) -> None:
        if alarm.verdict is Verdict.CORRUPT:
            self._result.faults += 1
            self._untold_fault = alarm
            if self._plan.on_fault == "stop":
                self._stop_reason = f"The guard has stopped the job, for a fault on {self._plan.node}. {alarm.reason}"
                self._peers.post("stop", self._stop_reason.encode())
        self.reporter.raise_alarm(alarm, save_reproducer)

    @_harmless
    def _meet(self, moment: str) -> None:
        """Wait for the other ranks, and learn whether one of them has found a reason to stop."""
        peers = self._peers
        peers.meet(f"{moment}/{self._step}")
        if self._plan.on_fault == "stop" and (reason := peers.read("stop")):
            self._stop_reason = self._stop_reason or reason.decode()
            # The rank that serves the store must not end before the others have read this.
            peers.meet("stopped")
        if peers.problem:
            self.reporter.note(f"{peers.problem} From then on, replicas may not have been compared.")

    @_harmless
    def _finish(self) -> None:
        if self._checked and self._checked.seconds and self._stop_reason:
            self._coverage.steps += 1
            self._coverage.replayed_steps += self._schedule.next_kind is Kind.REPLAY
        self._drop_checked_step()
        if self._nonfinite and (found := self._nonfinite.finish(self._coverage.steps, self._optimizer())):
            self._raise(self.reporter.of_nonfinite(found))
        if self._has_trained or self._result.alarms:
            self._write()

    def _write(self) -> None:
        self._result.overhead, self._written = self._schedule.overhead, perf_counter()
        self.reporter.write()

    def _drop_checked_step(self) -> None:
        if self._checked:
            self._checked.end()
            self._checked = None


_INSTALLED: weakref.WeakSet[Guard] = weakref.WeakSet()


def _after_fork() -> None:
    for guard in _INSTALLED:
        guard.after_fork()


os.register_at_fork(after_in_child=_after_fork)
