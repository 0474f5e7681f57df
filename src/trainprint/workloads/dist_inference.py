"""SuperBench's dist-inference: layers that compute, communicate and activate, each fed by the one before."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn

from trainprint.core.errors import UsageError
from trainprint.workloads.base import Batch, Dataset, Workload
from trainprint.workloads.options import Depth, Size
from trainprint.workloads.portable import Stream

_DISTINCT_SAMPLES = 251
_SAMPLES = 2**20


@dataclass(frozen=True)
class Rows:
    """Cycles through a few random rows. Their number is prime, so that batches and ranks do not repeat each other."""

    values: torch.Tensor

    def __len__(self) -> int:
        return _SAMPLES

    def take(self, positions: torch.Tensor) -> Batch:
        return Batch({"rows": self.values[positions % len(self.values)]}, torch.zeros_like(positions))


class DistInference(Workload):
    communicates: ClassVar[bool] = True

    input_size: Size
    hidden_size: Size
    num_layers: Depth
    computation_kernel: Literal["matmul", "addmm", "mul"]
    communication_kernel: Literal["allreduce", "allgather", "alltoall"]
    activation_kernel: Literal["relu", "sigmoid", "tanh"]

    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        return Dataset("synthetic", Rows(Stream(seed, "rows").normal(_DISTINCT_SAMPLES, self.input_size)))

    def build_model(self, dataset: Dataset) -> nn.Module:
        name = "input_size" if self.computation_kernel == "mul" else "hidden_size"
        if self.communication_kernel == "alltoall" and getattr(self, name) % _ranks():
            raise UsageError(f"alltoall needs workload.{name}={getattr(self, name)} to divide by the {_ranks()} ranks")
        return Layers(self)

    def initialize(self, model: nn.Module, seed: int) -> None:
        # Biases are random too, since addmm would add nothing with zeros.
        for name, parameter in model.named_parameters():
            Stream(seed, "weight", name).fill_uniform(parameter, len(parameter) ** -0.5)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        raise UsageError("dist-inference has nothing to train. Use action=infer.")

    def logits(self, output: Any) -> torch.Tensor:
        """Return no scores, since this workload has no classes."""
        return torch.empty(len(output), 0)

    def loss(self, output: Any, batch: Batch) -> torch.Tensor:
        mean: torch.Tensor = output.mean(dtype=torch.float32)
        return mean

    def score(self, logits: torch.Tensor, target: torch.Tensor) -> dict[str, float]:
        return {}


class Computation(nn.Module):
    def __init__(self, kernel: str, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = None if kernel == "mul" else nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if kernel == "addmm" else None

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if self.weight is None:
            return rows * rows
        return rows @ self.weight if self.bias is None else torch.addmm(self.bias, rows, self.weight)


class Collective(nn.Module):
    """Runs one collective. It is a separate module, so that its output gets a digest of its own."""

    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if not dist.is_initialized() or rows.is_meta:
            return rows[None] if self.kernel == "allgather" else rows
        if self.kernel == "allreduce":
            dist.all_reduce(rows)
            return rows
        if self.kernel == "allgather":
            gathered = rows.new_empty(_ranks(), *rows.shape)
            dist.all_gather(list(gathered), rows)
            return gathered
        received = torch.empty_like(rows)
        dist.all_to_all_single(received.view(-1), rows.view(-1))
        return received


class Layer(nn.Module):
    def __init__(self, options: DistInference, inputs: int) -> None:
        super().__init__()
        self.computation = Computation(options.computation_kernel, inputs, options.hidden_size)
        self.collective = Collective(options.communication_kernel)
        self.activation = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}[options.activation_kernel]()

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        activated: torch.Tensor = self.activation(self.collective(self.computation(rows)))
        # Without the mean, the gathered tensor would grow by the number of ranks with each layer.
        return activated.mean(dim=0) if self.collective.kernel == "allgather" else activated


class Layers(nn.Module):
    def __init__(self, options: DistInference) -> None:
        super().__init__()
        widths = [options.input_size, *[options.hidden_size] * (options.num_layers - 1)]
        self.layers = nn.Sequential(*(Layer(options, width) for width in widths))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.layers(rows)
        return output


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
