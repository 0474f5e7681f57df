"""Watches a training without changing its bits, and tells the recorder.

Modules are watched by wrapping `nn.Module.__call__`. Hooks on a module would turn off fast paths that round
differently, and global hooks see no keyword arguments.
"""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainprint.core.plan import GRAPH_NOTE
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals
from trainprint.recorder.graphs import Capture, graph_classes
from trainprint.recorder.local_gradients import LocalGradients
from trainprint.recorder.names import Model, unwrap
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.step_hooks import Arguments, StepHooks
from trainprint.recorder.torch_internals import (
    compiler_callback,
    graph_task_id,
    inside_functorch,
    is_jit_tracing,
    never_compiled,
)


class Hooks(StepHooks):
    """With `after_step`, it finds the models, optimizers and losses itself, and each optimizer step ends a step.

    Without, it watches only what the recorder has been given, and the caller ends the steps.
    """

    def __init__(self, recorder: Recorder, after_step: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.stack: list[str] = []
        """The names of the modules that are running, outermost first."""
        self._recorder = recorder
        self._after_step = after_step
        self._thread: int | None = None
        self._is_fork = False
        self._calls = 0
        self._local_gradients = LocalGradients(recorder)
        self._capture: Capture | None = None
        self._captures: weakref.WeakKeyDictionary[Any, Capture] = weakref.WeakKeyDictionary()
        self._undo.callback(self._local_gradients.remove)

    def install(self) -> None:
        super().install()
        self._wrap(nn.Module, "__call__", self._module_call)
        self._wrap(torch_internals.LoaderIterator, "__next__", self._next_batch)
        for graph in graph_classes():
            self._wrap(graph, "capture_begin", self._capture_begin)
            self._wrap(graph, "capture_end", self._capture_end)
            self._wrap(graph, "replay", self._replay)
        for setter in ("use_deterministic_algorithms", "set_deterministic_debug_mode"):
            self._wrap(
                torch, setter, partial(self._recorder.flags.watching, has_started=lambda: self._recorder.started)
            )
        _INSTALLED.add(self)

    def remove(self) -> None:
        self._capture = None
        super().remove()

    def after_fork(self) -> None:
        """Stop watching in a fork of a recording process, which is a data worker. An earlier fork may be a rank."""
        self._thread = None
        self._is_fork = self._is_fork or self.active
        self.active = self.active and not self._recorder.started and self._after_step is not None

    def notice_training_in_fork(self) -> None:
        """Tell the parent that training goes on in a fork, where it is not recorded."""
        if self._is_fork and not self.active and torch.utils.data.get_worker_info() is None:
            self._is_fork = False
            self._recorder.report_training_in_fork()

    def _work_begins(self) -> None:
        """Run before a model is called from outside any other."""

    def _backward_begins(self, losses: list[torch.Tensor]) -> None:
        """Run before the recorder sees the losses of a backward pass."""

    def _backward_ends(self) -> None:
        """Run after a backward pass that `_backward_begins` was told of."""

    def _module_call(self, original: Any) -> Any:
        is_compiling, this_thread = torch.compiler.is_compiling, threading.get_ident
        recorder, by_module, stack = self._recorder, self._recorder.models.by_module, self.stack
        modes, is_grad_enabled = recorder.watches.modes.called, torch.is_grad_enabled

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or compiler_callback() or graph_task_id() != -1 or inside_functorch():
                return original(module, *args, **kwargs)
            if not self.active:
                if self._capture and (known := by_module.get(id(module))) and known[1].root() is module:
                    self._capture.see_model_call(known[0], args, kwargs)
                return original(module, *args, **kwargs)
            if (self._thread != this_thread() and self._thread is not None) or is_jit_tracing():
                return original(module, *args, **kwargs)
            found = by_module.get(id(module)) or self._identify(module)
            if found is None:
                return original(module, *args, **kwargs)
            name, model = found
            evaluating = False
            if not stack:
                evaluating = self._enter_model(module, name, model, (args, kwargs))
            if is_grad_enabled():
                modes[name] = module.training
            self._calls = calls = self._calls + 1
            if observer := recorder.observer:
                recorder.observe(observer.module_begins, module, name, len(stack), (args, kwargs))
            stack.append(name)
            try:
                output = original(module, *args, **kwargs)
            finally:
                stack.pop()
            # No loss follows an evaluation, so the model's own result stands for what came after its last module.
            if self._calls == calls or evaluating:
                recorder.add_output(name, output)
            if observer:
                recorder.observe(observer.module_ends, module, len(stack), output)
            return output

        return __call__

    def _identify(self, module: nn.Module) -> tuple[str, Model] | None:
        """Return the module's name and model, or None for a wrapper, a loss or a transform of the data."""
        models = self._recorder.models
        inner = unwrap(module)
        if inner is not module and not torch_internals.is_compiled(module):
            return None
        if id(inner) not in models.by_module and next(inner.parameters(), None) is not None:
            if self._after_step is None and self.stack:
                for model in models.known:
                    models.rescan(model)
            elif self._after_step and not self._in_data_worker():
                models.discover(inner)
        return models.by_module.get(id(inner))

    def _in_data_worker(self) -> bool:
        self.active = self.active and torch.utils.data.get_worker_info() is None
        return not self.active

    def _enter_model(self, module: nn.Module, name: str, model: Model, arguments: Arguments) -> bool:
        self._thread = threading.get_ident()
        self._work_begins()
        evaluating = not module.training and not torch.is_grad_enabled()
        self._recorder.enter_model(model, name, evaluating, *arguments)
        self._local_gradients.watch(model)
        return evaluating

    @never_compiled(callees=True)
    def _before_backward(self, tensors: Any) -> bool:
        """Record the losses and labels, and say whether this backward pass is watched."""
        if self._after_step:
            self.notice_training_in_fork()
        if self._capture and graph_task_id() == -1:
            self._capture.see_backward(self._take_losses(tensors))
        if not self.active or graph_task_id() != -1 or inside_functorch() or self._in_data_worker():
            return False
        losses = self._take_losses(tensors)
        self._backward_begins(losses)
        self._recorder.before_backward(losses, record_losses=self._after_step is not None)
        return True

    @never_compiled(callees=True)
    def _after_backward(self) -> None:
        self._recorder.after_backward()
        self._backward_ends()

    def _capture_begin(self, original: Any) -> Any:
        def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> None:
            original(graph, *args, **kwargs)
            if self.active:
                self._recorder.note(GRAPH_NOTE)
                self._capture = self._captures[graph] = Capture()
                self.active, self._recorder.is_capturing = False, True

        return capture_begin

    def _capture_end(self, original: Any) -> Any:
        def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> None:
            if self._capture and self._capture is self._captures.get(graph):
                self._capture, self.active, self._recorder.is_capturing = None, True, False
            original(graph, *args, **kwargs)

        return capture_end

    def _replay(self, original: Any) -> Any:
        def replay(graph: Any, /) -> None:
            original(graph)
            if self.active and (capture := self._captures.get(graph)):
                self._after_replay(capture)

        return replay

    @never_compiled(callees=True)
    def _after_replay(self, capture: Capture) -> None:
        if capture.losses:
            self._recorder.after_replay(capture.inputs, capture.losses, record_losses=self._after_step is not None)
        for optimizer in capture.optimizers:
            self._optimizer_begins(optimizer, None)
            self._optimizer_ends(optimizer)

    def _next_batch(self, original: Any) -> Any:
        def __next__(iterator: Any) -> Any:
            try:
                batch = original(iterator)
            except StopIteration:
                self._see_batch(iterator, StopIteration)
                raise
            self._see_batch(iterator, batch)
            return batch

        return __next__

    @never_compiled(callees=True)
    def _see_batch(self, iterator: Any, batch: Any) -> None:
        recorder = self._recorder
        if not self.active or self._thread not in (None, threading.get_ident()) or self._in_data_worker():
            return
        if batch is StopIteration:
            recorder.watches.loaders.see_end(recorder.step, iterator)
        else:
            recorder.observe(recorder.watches.loaders.see_batch, recorder.step, iterator, batch)

    @property
    def _wants_losses(self) -> bool:
        return self.active or self._capture is not None

    def _see_loss_scaling(self, scaler: torch.amp.GradScaler) -> None:
        if settings := self._recorder.watches.settings:
            with unobserved():
                settings.see_loss_scale(scaler.get_scale())

    def _watches_step(self, optimizer: Optimizer) -> bool:
        if not (self._after_step or self._stepping or optimizer in self._recorder.optimizers):
            return False
        if not self.active:
            self.notice_training_in_fork()
            if self._capture:
                self._capture.optimizers[optimizer] = None
        return self.active

    def _gradients_are_ready(self, optimizer: Optimizer) -> None:
        self._recorder.add_gradients(optimizer)

    def _weights_are_updated(self, optimizer: Optimizer, *, is_skipped: bool) -> None:
        self._recorder.after_update(optimizer, is_skipped=is_skipped)
        if self._after_step:
            self._recorder.optimizers = [optimizer]
            self._recorder.end_step()
            self._after_step()


_INSTALLED: weakref.WeakSet[Hooks] = weakref.WeakSet()


def _after_fork() -> None:
    for hooks in _INSTALLED:
        hooks.after_fork()


os.register_at_fork(after_in_child=_after_fork)
