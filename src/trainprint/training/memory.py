"""Refuses a training that cannot fit in memory, before any of it is allocated."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainprint.core.errors import UsageError
from trainprint.core.memory import host_memory
from trainprint.workloads.base import Dataset, Workload

# Below both, activations cannot matter, and a forward pass on the meta device would cost more than the training.
_SMALL_WEIGHT_BYTES = 2**26
_SMALL_BATCH_ELEMENTS = 2**14


@dataclass(frozen=True)
class Estimate:
    """A lower bound on the bytes that one process needs. It leaves out workspaces and temporary tensors."""

    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        # Gradients come into being as activations are freed.
        return self.weights + self.optimizer + max(self.gradients, self.activations)


def require_fit(
    workload: Workload,
    dataset: Dataset,
    *,
    device: torch.device,
    batch_size: int,
    training: bool,
    processes: int,
    is_half: bool = False,
) -> None:
    """Raise if the training cannot fit. `batch_size` is per process, and `processes` counts those on this node."""
    need = estimate(workload, dataset, batch_size=batch_size, training=training, is_half=is_half)
    # A model is built on the host, also where it then moves to an accelerator.
    on_host = need.total if device.type == "cpu" else need.weights
    demands = [("host memory", on_host * processes, host_memory())]
    if device.type != "cpu" and (capacity := _device_memory(device)):
        demands.insert(0, (f"memory on {device}", need.total, capacity))
    for place, needed, capacity in demands:
        if needed > capacity:
            raise UsageError(
                f"This workload needs at least {_gibibytes(needed)} of {place}, and there is {_gibibytes(capacity)}. "
                f"It has {need.parameters:,} parameters; each process ({processes} here) holds "
                f"{_gibibytes(need.weights)} of weights, {_gibibytes(need.gradients)} of gradients, "
                f"{_gibibytes(need.optimizer)} of optimizer state and {_gibibytes(need.activations)} of activations. "
                "Use size=tiny, a smaller batch_size, or fewer or narrower layers."
            )


def estimate(
    workload: Workload, dataset: Dataset, *, batch_size: int, training: bool, is_half: bool = False
) -> Estimate:
    """With `is_half` the activations have 16 bits. Autocast does not act on the meta device."""
    with torch.device("meta"):
        model = workload.build_model(dataset)
    parameters = list(model.parameters())
    weights = sum(tensor.nbytes for tensor in (*parameters, *model.buffers()))
    inputs = {
        name: torch.empty(batch_size, *sample.shape[1:], dtype=sample.dtype, device="meta")
        for name, sample in dataset.train.take(torch.arange(1)).inputs.items()
    }
    activations = sum(tensor.nbytes for tensor in inputs.values())
    if weights > _SMALL_WEIGHT_BYTES or sum(tensor.numel() for tensor in inputs.values()) > _SMALL_BATCH_ELEMENTS:
        with nullcontext() if getattr(workload, "attention", "math") == "math" else _FusedAttention():
            activations += _activation_bytes(model, inputs, training) // (2 if is_half else 1)
    count = sum(parameter.numel() for parameter in parameters)
    if not training:
        return Estimate(count, weights, 0, 0, activations)
    trained = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    sparse = sum(table.weight.nbytes for table in tables if table.sparse)
    settings = workload.build_optimizer(model).defaults
    moments = 2 if "betas" in settings else 1 if settings.get("momentum") else 0
    return Estimate(count, weights, trained - sparse, moments * trained, activations)


class _FusedAttention(TorchFunctionMode):
    """On the meta device, attention saves a score for each pair of tokens. A fused kernel saves only its inputs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.scaled_dot_product_attention or len(args) < 3:
            return func(*args, **(kwargs or {}))
        query, key, value = args[:3]
        return query * (key * value).sum()


def _activation_bytes(model: nn.Module, inputs: dict[str, torch.Tensor], training: bool) -> int:
    """Return the bytes that are saved for the backward pass or, in inference, those of the largest such tensor."""
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    kept: set[torch.UntypedStorage] = set()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept.add(tensor.untyped_storage())
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model.train(training)(**inputs)
    except (RuntimeError, UsageError):
        # Shapes that depend on values, and some kernels, do not exist on the meta device. What came before is a floor.
        pass
    sizes = [storage.nbytes() for storage in kept - weights]
    return sum(sizes) if training else max(sizes, default=0)


def _device_memory(device: torch.device) -> int | None:
    read_properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return getattr(read_properties(device), "total_memory", None) if read_properties else None


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
