"""Watches every loss, and the gradients as often as the budget allows, for the first NaN or infinity."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder.losses import StepLosses
from trainprint.recorder.stats import StatsQueue, TensorStats, tensor_stats

# A pass that is this quick is made at every step, whatever the budget.
_NEGLIGIBLE_SECONDS = 100e-6
# The host does not see how long a device takes to read.
_DEVICE_BYTES_A_SECOND = 1e12


@dataclass(frozen=True)
class Nonfinite:
    step: int
    kind: str
    weight: Tensor | None = None


class NonfiniteWatch:
    """It never makes the host wait for the step that a device is working on."""

    def __init__(self) -> None:
        self._losses = StepLosses()
        self._waiting: deque[Callable[[], Nonfinite | None]] = deque()
        self._is_on_a_device = False
        self._scan_seconds = self._credit_seconds = 0.0
        self._last_scan = 0

    def see_losses(self, losses: list[Tensor]) -> None:
        for loss in losses:
            self._is_on_a_device |= not loss.is_cpu
            self._losses.add(loss)

    def see_step(self, step: int, optimizer: Optimizer | None, allowed_seconds: float) -> Nonfinite | None:
        """Call this when the gradients are ready. Give no optimizer if they may overflow on purpose."""
        read_loss, has_gap = self._losses.take(is_named=False), self._last_scan < step - 1
        self._credit_seconds = min(self._credit_seconds + allowed_seconds, 2 * self._scan_seconds)
        weights: list[Tensor] = []
        read_stats: Callable[[], list[TensorStats | None]] = list
        if optimizer and self._scan_seconds <= max(self._credit_seconds, _NEGLIGIBLE_SECONDS):
            weights, read_stats = self._scan(optimizer)
            self._last_scan = step

        def read() -> Nonfinite | None:
            if not math.isfinite(read_loss() or 0):
                # A gradient that was not looked at may have gone into the weights.
                earlier = has_gap and optimizer and not self._is_on_a_device and spoiled_weight(step - 1, optimizer)
                return earlier or Nonfinite(step, "loss")
            return _first(step, "gradient", weights, read_stats())

        self._waiting.append(read)
        return self._waiting.popleft()() if len(self._waiting) > self._is_on_a_device else None

    def finish(self, step: int, optimizer: Optimizer | None) -> Nonfinite | None:
        found = next(filter(None, (read() for read in self._waiting)), None)
        if not math.isfinite(self._losses.take(is_named=False)() or 0):
            # The script has seen it too, and has ended before the optimizer's step.
            return found or Nonfinite(step + 1, "loss")
        return found or (spoiled_weight(step, optimizer) if optimizer and self._last_scan < step else None)

    def _scan(self, optimizer: Optimizer) -> tuple[list[Tensor], Callable[[], list[TensorStats | None]]]:
        began, queue = perf_counter(), StatsQueue()
        weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
        gradients = cast(list[Tensor], [weight.grad for weight in weights])
        if self._is_on_a_device or not _sums_are_finite(gradients):
            queue.add_many(gradients)
        else:
            weights = []
        seconds = perf_counter() - began
        if self._is_on_a_device:
            seconds += sum(each.numel() * each.element_size() for each in gradients) / _DEVICE_BYTES_A_SECOND
        self._credit_seconds = max(0.0, self._credit_seconds - seconds)
        # The first pass also loads code, and a later one may have been interrupted.
        self._scan_seconds = min(seconds, 2 * self._scan_seconds or _NEGLIGIBLE_SECONDS)
        return weights, queue.take()


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def spoiled_weight(step: int, optimizer: Optimizer) -> Nonfinite | None:
    weights = weights_of(optimizer)
    return _first(step, "weight", weights, tensor_stats(weights))


def _first(step: int, kind: str, weights: list[Tensor], stats: list[TensorStats | None]) -> Nonfinite | None:
    return next((Nonfinite(step, kind, each) for each, own in zip(weights, stats, strict=True) if own and own[1]), None)


def _sums_are_finite(gradients: list[Tensor]) -> bool:
    """This is the quickest pass on a CPU. A sum that only overflows costs a closer look."""
    if not all(type(each) is Tensor and each.layout is torch.strided for each in gradients):
        return False
    with unobserved():
        return math.isfinite(abs(sum([each.sum().item() for each in gradients])))
