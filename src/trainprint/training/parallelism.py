"""How an engine plugs into the training loop. This base is one process on its own."""

from typing import TypeVar

import torch
from torch import nn

from trainprint.workloads.base import Workload

T = TypeVar("T")


class Parallelism:
    rank = 0
    ranks = 1
    local_rank = 0
    local_ranks = 1

    def connect(self, device: torch.device) -> None:
        """Joins the other ranks."""

    def wrap(self, model: nn.Module) -> nn.Module:
        """What training steps call in the model's place."""
        return model

    def build_optimizer(self, workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
        return workload.build_optimizer(model)

    def share(self, positions: torch.Tensor) -> torch.Tensor:
        """This rank's part of a global batch."""
        return positions

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        return [value]

    def disconnect(self) -> None:
        """After the last step."""
