"""How an engine plugs into the training loop. This base is one process on its own."""

import socket
from typing import Any, TypeVar

import torch
from torch import nn

from trainprint.core.job_dir import RankInfo
from trainprint.recorder.recorder import Recorder
from trainprint.training.devices import select_device
from trainprint.workloads.base import Workload

T = TypeVar("T")


class Parallelism:
    is_server = False
    """This rank takes no batches: `after_optimizer_step` is the whole of its step."""
    needs_warmup_backward = False
    """The first backward pass settles how later ones are reduced, so a resumed training must make one beforehand."""

    def __init__(self, rank_info: RankInfo | None = None, trainers: int = 1) -> None:
        self.rank_info = rank_info or RankInfo(0, 1, 0, 1, socket.gethostname())
        self.trainers = trainers
        """The ranks that share a batch."""

    def connect(self, device_setting: str) -> torch.device:
        """Takes this rank's device, and joins the other ranks."""
        return select_device(device_setting)

    def build_optimizer(self, workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
        return workload.build_optimizer(model)

    def wrap(self, model: nn.Module) -> nn.Module:
        """What training steps call in the model's place."""
        return model

    def share(self, positions: torch.Tensor) -> torch.Tensor:
        """This rank's part of a global batch. It is empty where a last batch has too few samples."""
        return positions.tensor_split(self.trainers)[self.rank_info.rank]

    def after_optimizer_step(self, step: int, recorder: Recorder) -> None:
        """After the optimizer's step, while the gradients are still there."""

    def gather(self, value: T, *, with_servers: bool = False) -> list[T]:
        """Every trainer's value, by rank."""
        return [value]

    def own_state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """What a checkpoint must hold for this rank, beyond the first rank's model and optimizer."""
        return {"buffers": dict(model.named_buffers())} if self.rank_info.rank else {}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes back what `own_state` gave, beyond the `model`, `buffers` and `optimizer`, which are loaded already."""

    def progress(self) -> float:
        """Asked from another thread when the job hangs. A rank that waits for another has more of it."""
        return 0

    def disconnect(self) -> None:
        """After the last step."""
