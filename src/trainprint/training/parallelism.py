"""The hooks through which an engine takes part in the training loop. The base class is a single process."""

from typing import Any, TypeVar

import torch
from torch import nn

from trainprint.core.job_dir import RankInfo
from trainprint.core.node_names import local_node_name
from trainprint.recorder.recorder import Recorder
from trainprint.training.devices import select_device
from trainprint.workloads.base import Workload

T = TypeVar("T")


class Parallelism:
    is_server = False
    """Whether this rank is a parameter server. It takes no batches: `after_optimizer_step` is the whole of its step."""
    needs_warmup_backward = False
    """Whether a resumed training must first run a backward pass, because the first decides how later ones reduce."""

    def __init__(self, rank_info: RankInfo | None = None, trainers: int = 1) -> None:
        self.rank_info = rank_info or RankInfo(0, 1, 0, 1, local_node_name())
        self.trainers = trainers
        """The number of ranks that share a batch."""

    def connect(self, device_setting: str) -> torch.device:
        """Select this rank's device, connect to the other ranks, and return the device."""
        return select_device(device_setting)

    def build_optimizer(self, workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
        return workload.build_optimizer(model)

    def wrap(self, model: nn.Module) -> nn.Module:
        """Return the module that training steps call in place of the model."""
        return model

    def share(self, positions: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of a global batch. It is empty where a last batch has too few samples."""
        return positions.tensor_split(self.trainers)[self.rank_info.rank]

    def after_optimizer_step(self, step: int, recorder: Recorder) -> None:
        """Runs right after the optimizer's step, before the gradients are cleared."""

    def gather(self, value: T, *, with_servers: bool = False) -> list[T]:
        """Return every trainer's value, in the order of their ranks."""
        return [value]

    def own_state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Return what a checkpoint must hold for this rank, beyond rank 0's model and optimizer."""
        return {"buffers": dict(model.named_buffers())} if self.rank_info.rank else {}

    def restore(self, state: dict[str, Any]) -> None:
        """Restore what `own_state` returned. Its `model`, `buffers` and `optimizer` are loaded already."""

    def progress(self) -> float:
        """Return how far this rank has come, for finding a hung one. Another thread calls this when the job hangs."""
        return 0

    def disconnect(self) -> None:
        """Runs after the last step."""
