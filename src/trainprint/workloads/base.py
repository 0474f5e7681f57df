"""What a workload gives the training loop: a model, samples and a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pyarrow as pa
import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from trainprint.datasets.prepared import describe, select_split
from trainprint.workloads.portable import Stream


@dataclass(frozen=True)
class Batch:
    """A batch of samples. The first dimension of every tensor is the batch dimension."""

    inputs: dict[str, torch.Tensor]
    """The keyword arguments that the model is called with."""
    target: torch.Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch({name: value.to(device) for name, value in self.inputs.items()}, self.target.to(device))


class Samples(Protocol):
    """A data set that the loop draws from by position, so that any rank or resumed run can find its batch."""

    def __len__(self) -> int: ...

    def take(self, positions: torch.Tensor) -> Batch:
        """Return the samples at these positions as new CPU tensors, which the caller may change."""


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Samples
    evaluation: Samples | None = None
    shuffle: bool = False

    @classmethod
    def from_table(cls, prepared: pa.Table | None, read_split: Callable[[pa.Table], Samples]) -> "Dataset":
        """Wrap the user's prepared data, to be shuffled for each epoch."""
        assert prepared is not None, "the workload's YAML file must say what it `reads`"
        train, evaluation = select_split(prepared, "train"), select_split(prepared, "eval")
        held_out = read_split(evaluation) if evaluation.num_rows else None
        return cls(describe(prepared).name, read_split(train), held_out, shuffle=True)


class Workload(BaseModel, ABC):
    """A model with its data and loss. The fields are the options in its YAML file."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    communicates: ClassVar[bool] = False
    """Whether the forward pass calls collectives, in which case all ranks need the same number of samples."""

    @abstractmethod
    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        """Build the samples. `prepared` holds the user's data if the YAML file says what the workload `reads`."""

    @abstractmethod
    def build_model(self, dataset: Dataset) -> nn.Module:
        """Build the model in fp32. It is also called on the meta device, to estimate the memory needed."""

    def initialize(self, model: nn.Module, seed: int) -> None:
        """Set the initial weights, to the same bits on every platform."""
        for name, parameter in model.named_parameters():
            owner, _, role = name.rpartition(".")
            module = model.get_submodule(owner)
            if "bias" in role:
                nn.init.zeros_(parameter)
            elif "Norm" in type(module).__name__:
                nn.init.ones_(parameter)
            else:
                Stream(seed, "weight", name).fill_uniform(parameter, self.initial_deviation(name, parameter))
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None:
                nn.init.zeros_(module.weight[module.padding_idx])

    def initial_deviation(self, name: str, parameter: torch.Tensor) -> float:
        """Return a weight's initial standard deviation, 1 / sqrt(fan-in) by default. Biases and norms do not use it."""
        return 1 / math.sqrt(max(1, math.prod(parameter.shape[1:])))

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def logits(self, output: Any) -> torch.Tensor:
        """Extract the class scores from the model's output, with one row for each sample."""
        assert isinstance(output, torch.Tensor)
        return output

    def loss(self, output: Any, batch: Batch) -> torch.Tensor:
        """Return the mean loss over the batch."""
        return nn.functional.cross_entropy(self.logits(output).float(), batch.target)

    def score(self, logits: torch.Tensor, target: torch.Tensor) -> dict[str, float]:
        """Compute quality metrics from the fp32 logits and the targets of a whole epoch, on the CPU."""
        return {"accuracy": (logits.argmax(dim=-1) == target).double().mean().item()}
