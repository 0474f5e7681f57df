"""Sees every operator of one sampled step, and hands it to the sensors."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainprint.core.guard_result import Coverage
from trainprint.digests.logical_bytes import UnreadableTensorError
from trainprint.guarding import mode_stack
from trainprint.guarding.calls import NO_ROOM, NOT_PLAIN, Call, Execution, NotCoveredError
from trainprint.guarding.confirmation import Mismatch
from trainprint.guarding.recomputation import Recomputation
from trainprint.guarding.repeatability import repeatability_of
from trainprint.guarding.replay import Replay
from trainprint.recorder import torch_internals
from trainprint.recorder.call_sites import running_module, source_line
from trainprint.recorder.operator_roles import roles_of
from trainprint.recorder.tensor_copies import is_dense

_Site = tuple[nn.Module | None, str | None]
_NO_SITE = (None, None)


@dataclass(frozen=True)
class Sighting:
    mismatch: Mismatch
    call: Call
    phase: str
    module: nn.Module | None
    source: str | None


@dataclass(frozen=True)
class Listener:
    phase: Callable[[], str]
    on_first_operator: Callable[[], None]
    on_mismatch: Callable[[Sighting], None]
    on_error: Callable[[Exception], None]


class CheckedStep(TorchDispatchMode):
    """The training always gets the result of its own execution, and its own exceptions."""

    supports_higher_order_operators = True

    def __init__(
        self, listener: Listener, coverage: Coverage, seconds: float, *, replays: bool, compares_recomputation: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener, self._coverage, self._allowed_seconds = listener, coverage, seconds
        self._replay = Replay(coverage) if replays else None
        self._recomputation = Recomputation(coverage) if compares_recomputation else None
        self._sites: dict[int, _Site] = {}
        self._sensitive_result: torch.Tensor | None = None
        self.is_checking = True
        self.has_seen_recomputation = False
        self.seconds = 0.0
        """The time spent in the guard's own code."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would run its functions uncompiled, from here on."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """`never_compiled` does the same, without the cost on each call."""
        return False

    def end(self) -> bool:
        """Return False if another thread began the step. The mode is then left there, and does nothing."""
        self.is_checking, self._replay, self._recomputation, self._sites = False, None, None, {}
        return mode_stack.remove(self)

    @torch_internals.never_compiled(callees=True)
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._sensitive_result is not None:
            mode_stack.hide_from_backward(self, self._sensitive_result)
            self._sensitive_result = None
        if not isinstance(func, torch._ops.OpOverload) or torch_internals.is_only_tracing():
            return func(*args, **kwargs)
        if self.is_checking and any(hasattr(each, "__tensor_flatten__") for each in types):
            # A DTensor or a like wrapper then calls operators on its plain tensors, and those come back here.
            return NotImplemented
        pending = self._guarded(func, self._before, args, kwargs) if self.is_checking else None
        result = func(*args, **kwargs)
        if func in mode_stack.SENSITIVE_OPERATORS:
            self._sensitive_result = result
        if pending:
            self._guarded(func, self._after, *pending, result)
        return result

    def _guarded(self, operator: Any, work: Callable[..., Any], *args: Any) -> Any:
        began = perf_counter()
        try:
            return work(operator, *args)
        except NotCoveredError as why:
            self._coverage.leave_out(str(why), str(operator))
        except UnreadableTensorError:
            self._coverage.leave_out("their tensors cannot be read", str(operator))
        except Exception as error:
            if not _is_out_of_memory(error):
                self._listener.on_error(error)
            self._coverage.leave_out(NO_ROOM, str(operator))
        finally:
            self.seconds += perf_counter() - began
        return None

    def _before(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Call, str, _Site, bytes | None] | None:
        if not self.seconds:
            self._listener.on_first_operator()
        phase = self._listener.phase()
        # Checkpointing runs a forward pass inside the backward pass.
        is_recomputed = phase == "backward" and torch.is_grad_enabled()
        if not (self._replay or is_recomputed or phase == "forward"):
            return None
        if phase == "backward" and not is_recomputed:
            site = self._sites.get(torch_internals.running_node_number(), _NO_SITE)
        else:
            site = _site_of(sys._getframe(3))
            self._sites.setdefault(torch_internals.newest_node_number(), site)
        if roles_of(operator).skipped or not _gives_tensors(operator):
            return None
        self.has_seen_recomputation |= is_recomputed
        self._coverage.operators += self._replay is not None
        if self.seconds > self._allowed_seconds:
            raise NotCoveredError("their step ran far longer than usual")
        if torch.is_inference_mode_enabled():
            raise NotCoveredError("they ran in inference mode")
        call = Call(operator, args, kwargs)
        if (self._replay or is_recomputed) and not repeatability_of(operator).why_not(call.device):
            call.keep_inputs()
        # The optimizer's tensors are its own, unless processes share them. Reading them all again would be slow.
        is_private = phase == "optimizer" and call.device.type == "cpu" and not any(map(Tensor.is_shared, call.inputs))
        inputs = None if is_private else call.input_digests()
        return call, "recomputation" if is_recomputed else phase, site, inputs

    def _after(self, operator: Any, call: Call, phase: str, site: _Site, inputs: bytes | None, result: Any) -> None:
        if not all(map(is_dense, outputs := call.outputs_of(result))):
            raise NotCoveredError(NOT_PLAIN)
        live, mismatch = Execution.of(outputs), None
        if self._recomputation and inputs is not None and phase == "forward":
            self._recomputation.see_forward(call, inputs, live)
        if self._replay and (why := repeatability_of(operator).why_not(call.device)):
            self._coverage.leave_out(why, str(operator))
        elif self._replay:
            mismatch = self._replay.check(call, inputs, live)
            self._coverage.replayed_operators += 1
        if self._recomputation and inputs is not None and phase == "recomputation" and not mismatch:
            mismatch = self._recomputation.check(call, inputs, live)
        if mismatch:
            self._listener.on_mismatch(Sighting(mismatch, call, phase, *site))


def _site_of(frame: FrameType) -> _Site:
    return running_module(frame), source_line(frame)


@functools.cache
def _gives_tensors(operator: Any) -> bool:
    return bool(roles_of(operator).mutated) or any("Tensor" in str(each.type) for each in operator._schema.returns)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
