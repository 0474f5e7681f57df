"""Workloads that train on random samples, as SuperBench's model benchmarks do."""

from abc import abstractmethod
from dataclasses import dataclass

import pyarrow as pa
import torch
from pydantic import Field
from torch import nn

from trainprint.workloads.base import Batch, Dataset, Workload
from trainprint.workloads.options import Count, LearningRate, Size
from trainprint.workloads.portable import Stream


class SyntheticWorkload(Workload):
    sample_count: Count
    num_classes: Size = Field(ge=2)
    learning_rate: LearningRate

    @abstractmethod
    def draw_inputs(self, stream: Stream) -> dict[str, torch.Tensor]:
        """Draw the inputs of one sample, with no batch dimension."""

    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        return Dataset("synthetic", SyntheticSamples(self, seed))

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), self.learning_rate, momentum=0.9, weight_decay=1e-4, nesterov=True)


@dataclass(frozen=True)
class SyntheticSamples:
    """Each sample is made when asked for, from the seed and its position alone."""

    workload: SyntheticWorkload
    seed: int

    def __len__(self) -> int:
        return self.workload.sample_count

    def take(self, positions: torch.Tensor) -> Batch:
        streams = [Stream(self.seed, "sample", position) for position in positions.tolist()]
        target = torch.stack([stream.integers(self.workload.num_classes) for stream in streams])
        samples = [self.workload.draw_inputs(stream) for stream in streams]
        return Batch({name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}, target)
