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
    """Some samples. The first dimension of every tensor counts them."""

    inputs: dict[str, torch.Tensor]
    """The keyword arguments that the model is called with."""
    target: torch.Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch({name: value.to(device) for name, value in self.inputs.items()}, self.target.to(device))


class Samples(Protocol):
    """A data set that the loop draws from by position, so that any rank or resumed run can find its batch."""

    def __len__(self) -> int: ...

    def take(self, positions: torch.Tensor) -> Batch:
        """Fresh CPU tensors, which the caller may change."""


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Samples
    evaluation: Samples | None = None
    shuffle: bool = False

    @classmethod
    def from_table(cls, prepared: pa.Table | None, read_split: Callable[[pa.Table], Samples]) -> "Dataset":
        """The user's data, shuffled for each epoch."""
        assert prepared is not None, "the workload's YAML file must say what it `reads`"
        train, evaluation = select_split(prepared, "train"), select_split(prepared, "eval")
        held_out = read_split(evaluation) if evaluation.num_rows else None
        return cls(describe(prepared).name, read_split(train), held_out, shuffle=True)


class Workload(BaseModel, ABC):
    """A model with its data and loss. The fields are the options in its YAML file."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    communicates: ClassVar[bool] = False
    """Its forward pass calls collectives, so every rank needs as many samples as the others."""

    @abstractmethod
    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        """`prepared` holds the user's data, where the YAML file says what the workload `reads`."""

    @abstractmethod
    def build_model(self, dataset: Dataset) -> nn.Module:
        """The model in fp32. Also called on the meta device, to size it."""

    def initialize(self, model: nn.Module, seed: int) -> None:
        """Sets the initial weights, to the same bits on every platform."""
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
        """For a weight that is neither a bias nor a norm's scale. By default, one over the root of its fan-in."""
        return 1 / math.sqrt(max(1, math.prod(parameter.shape[1:])))

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def logits(self, output: Any) -> torch.Tensor:
        """The scores for each class, one row a sample, out of what the model returned."""
        assert isinstance(output, torch.Tensor)
        return output

    def loss(self, output: Any, batch: Batch) -> torch.Tensor:
        """The mean over the batch."""
        return nn.functional.cross_entropy(self.logits(output).float(), batch.target)

    def score(self, logits: torch.Tensor, target: torch.Tensor) -> dict[str, float]:
        """Figures of quality, from the fp32 logits and the targets of a whole epoch, on the CPU."""
        return {"accuracy": (logits.argmax(dim=-1) == target).double().mean().item()}
