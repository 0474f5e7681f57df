"""Loss and quality over the samples of one epoch."""

from dataclasses import dataclass, field

import torch

from trainprint.training.parallelism import Parallelism
from trainprint.workloads.base import Workload


@dataclass
class RunningScores:
    losses: list[float] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    targets: list[torch.Tensor] = field(default_factory=list)

    def add(self, loss: torch.Tensor, logits: torch.Tensor, target: torch.Tensor) -> None:
        self.losses.append(loss.item())
        self.logits.append(logits.detach().to("cpu", torch.float32, copy=True))
        self.targets.append(target.cpu())

    def compute(self, workload: Workload, parallelism: Parallelism, prefix: str) -> dict[str, float]:
        """Return the loss and the workload's scores over all ranks, counting each sample once."""
        ranks = parallelism.gather(self)
        targets = [target for rank in ranks for target in rank.targets]
        losses = [loss for rank in ranks for loss in rank.losses]
        total = sum(loss * len(target) for loss, target in zip(losses, targets, strict=True))
        quality = workload.score(torch.cat([part for rank in ranks for part in rank.logits]), torch.cat(targets))
        figures = {"loss": total / sum(map(len, targets)), **quality}
        return {f"{prefix}_{name}": value for name, value in figures.items()}
