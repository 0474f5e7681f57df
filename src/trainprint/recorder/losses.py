"""Turns the losses of one step into the single number that the step reports."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.results import HostCopy
from trainprint.recorder import torch_internals


class StepLosses:
    def __init__(self) -> None:
        self.values: list[float | HostCopy] = []

    def add(self, loss: torch.Tensor) -> None:
        if loss.numel() == 1:
            with unobserved():
                shard = torch_internals.local_shard(loss).real
                self.values.append(float(shard) if shard.is_cpu else HostCopy(shard))

    def take(self, *, is_named: bool) -> Callable[[], float | None]:
        """Add up the losses of several backward passes, as autograd does. Average those that the caller names."""
        values, self.values = self.values, []

        def read() -> float | None:
            if not values:
                return None
            total = sum(each if isinstance(each, float) else _read(each) for each in values)
            return total / len(values) if is_named else total

        return read


def _read(loss: HostCopy) -> float:
    with unobserved():
        return float(loss.wait())


def as_tensors(loss: Any) -> Any:
    if isinstance(loss, torch.Tensor):
        return loss
    if isinstance(loss, Mapping):
        return {key: as_tensors(item) for key, item in loss.items()}
    if isinstance(loss, list | tuple):
        return [as_tensors(item) for item in loss]
    with unobserved():
        return torch.tensor(math.nan if loss is None else float(loss), dtype=torch.float64, device="cpu")
