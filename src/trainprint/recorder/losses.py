"""Turns the losses of one step into the single number that the step reports."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals


class StepLosses:
    def __init__(self) -> None:
        self.values: list[float | torch.Tensor] = []

    def add(self, loss: torch.Tensor) -> None:
        if loss.numel() == 1:
            with unobserved():
                shard = torch_internals.local_shard(loss).real
                # Reading an accelerator's loss would wait for it, so that is put off to the step's end.
                self.values.append(float(shard) if shard.is_cpu else shard.detach().clone())

    def take(self, *, is_named: bool) -> float | None:
        """Add up the losses of several backward passes, as autograd does. Average those that the caller names."""
        values, self.values = list(map(float, self.values)), []
        if not values:
            return None
        return sum(values) / len(values) if is_named else sum(values)


def as_tensors(loss: Any) -> Any:
    if isinstance(loss, torch.Tensor):
        return loss
    if isinstance(loss, Mapping):
        return {key: as_tensors(item) for key, item in loss.items()}
    if isinstance(loss, list | tuple):
        return [as_tensors(item) for item in loss]
    with unobserved():
        return torch.tensor(math.nan if loss is None else float(loss), dtype=torch.float64, device="cpu")
