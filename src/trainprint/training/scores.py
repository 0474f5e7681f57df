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

    def scores(self, workload: Workload, parallelism: Parallelism, prefix: str) -> dict[str, float]:
        """Over all ranks, each sample counted once."""
        tallies = parallelism.gather(self)
        targets = [target for tally in tallies for target in tally.targets]
        losses = [loss for tally in tallies for loss in tally.losses]
        total = sum(loss * len(target) for loss, target in zip(losses, targets, strict=True))
        quality = workload.score(torch.cat([part for tally in tallies for part in tally.logits]), torch.cat(targets))
        figures = {"loss": total / sum(map(len, targets)), **quality}
        return {f"{prefix}_{name}": value for name, value in figures.items()}
