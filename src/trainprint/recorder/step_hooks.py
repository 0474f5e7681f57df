"""Finds the backward passes and optimizer steps of a training, for the recorder and for the guard."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainprint.recorder import torch_internals
from trainprint.recorder.nesting import tensors_in
from trainprint.recorder.torch_internals import never_compiled

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    """A subclass is told of each step once, whether it has a closure, wraps other optimizers or is skipped."""

    def __init__(self) -> None:
        self.active = True
        self._stepping: list[Optimizer] = []
        self._in_closure = False
        self._optimizer_steps = 0
        self._unscaled: list[torch.Tensor] = []
        self._undo = ExitStack()

    @property
    def phase(self) -> str:
        if torch_internals.graph_task_id() != -1:
            return "backward"
        return "optimizer" if self._stepping and not self._in_closure else "forward"

    def install(self) -> None:
        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(torch.amp.GradScaler, "scale", self._scale)
        self._wrap(torch.amp.GradScaler, "step", self._scaler_step)
        self._undo.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)

    def remove(self) -> None:
        self.active = False
        self._undo.close()

    def _before_backward(self, tensors: Any) -> bool:
        """Say whether this backward pass is watched. If it is, call `_take_losses`."""
        raise NotImplementedError

    def _after_backward(self) -> None:
        """Run after a backward pass that is watched."""

    def _see_loss_scaling(self, scaler: torch.amp.GradScaler) -> None:
        """Run before a step whose loss was scaled."""

    def _watches_step(self, optimizer: Optimizer) -> bool:
        raise NotImplementedError

    def _gradients_are_ready(self, optimizer: Optimizer) -> None:
        """Run before the weights change."""

    def _weights_are_updated(self, optimizer: Optimizer, *, is_skipped: bool) -> None:
        """Run as the step ends."""

    def _wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        wrapper = never_compiled(callees=False)(make(original))
        setattr(owner, name, wrapper)

        @self._undo.callback
        def restore() -> None:
            # If somebody has wrapped it since, ours stays in place, switched off.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

    def _backward(self, original: Any) -> Any:
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            is_watched = not torch.compiler.is_compiling() and self._before_backward(tensors)
            result = original(tensors, *args, **kwargs)
            if is_watched:
                self._after_backward()
            return result

        return backward

    def _take_losses(self, tensors: Any) -> list[torch.Tensor]:
        """Return the losses of the backward pass that begins, as they were before any scaling."""
        if not self._in_closure:
            # These are left over from a step that raised, if the script caught that and went on.
            self._stepping.clear()
        losses, self._unscaled = self._unscaled or [tensor for _, tensor in tensors_in(tensors)], []
        return losses

    @property
    def _wants_losses(self) -> bool:
        return self.active

    def _scale(self, original: Any) -> Any:
        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._wants_losses:
                self._unscaled = [tensor for _, tensor in tensors_in(outputs)]
            return original(scaler, outputs)

        return scale

    def _scaler_step(self, original: Any) -> Any:
        def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(scaler, optimizer, *args, **kwargs)
            before = self._optimizer_steps
            if self.active and scaler.is_enabled():
                self._see_loss_scaling(scaler)
            result = original(scaler, optimizer, *args, **kwargs)
            if self._optimizer_steps == before:
                # Loss scaling skipped the step. It counts all the same.
                self._optimizer_begins(optimizer, None)
                self._optimizer_ends(optimizer, is_skipped=True)
            return result

        return step

    @never_compiled(callees=False)
    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if torch.compiler.is_compiling():
            # torch's own optimizers break the graph around their step anyway. This makes our hooks run outside it.
            if type(optimizer).__module__.startswith("torch.optim."):
                torch_internals.break_graph()
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        watched_closure = self._optimizer_begins(optimizer, closure if callable(closure) else None)
        if watched_closure is None:
            return None
        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": watched_closure}

    @never_compiled(callees=False)
    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._optimizer_ends(optimizer)

    @never_compiled(callees=True)
    def _optimizer_begins(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Callable[[], Any] | None:
        """A closure computes the gradients inside the step, so it is returned wrapped."""
        if not self._watches_step(optimizer):
            return None
        self._stepping.append(optimizer)
        # super().step() and optimizers that wrap others fire the hooks again.
        if len(self._stepping) > 1:
            return None
        if closure is None:
            self._gradients_are_ready(optimizer)
            return None

        def watched_closure() -> Any:
            self._in_closure = True
            try:
                loss = closure()
            finally:
                self._in_closure = False
            self._gradients_are_ready(optimizer)
            return loss

        return watched_closure

    @never_compiled(callees=True)
    def _optimizer_ends(self, optimizer: Optimizer, *, is_skipped: bool = False) -> None:
        if not self.active or optimizer not in self._stepping:
            return
        self._stepping.pop()
        if not self._stepping:
            self._optimizer_steps += 1
            # A fused optimizer is told of an overflow, and skips the step itself.
            self._weights_are_updated(optimizer, is_skipped=is_skipped or bool(vars(optimizer).get("found_inf")))
