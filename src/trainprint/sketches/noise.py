"""Adds noise of a chosen size to weights and gradients. What that does to a training is its tolerance."""

import math
import statistics
import zlib
from collections.abc import Iterator

import torch

from trainprint.recorder.names import Named
from trainprint.sketches.shards import plain_elements

# Parts of this size stay in the cache, and their temporaries need no fresh pages.
_CHUNK_ELEMENTS = 1 << 18


def perturb_weights(named: Named, size: float) -> None:
    """Multiply each element by 1 plus noise. Two runs with sizes of opposite sign get opposite noise."""
    for name, local in _writable(named):
        for part, noise in _with_noise(local, name):
            part.copy_(noise.mul_(size).add_(1).mul_(part))


def perturb_gradients(named: Named, size: float, step: int) -> None:
    """Add noise at the scale of the typical gradient, to show what the optimizer makes of one that is nearly zero.

    An exact zero, as in an embedding's unused rows, is the same in any arithmetic, and is left alone.
    """
    gradients = list(_writable(named))
    scales = [_root_mean_square(local) for _, local in gradients]
    if not scales or not all(map(math.isfinite, scales)):
        return
    typical = statistics.median([scale for scale in scales if scale] or [0.0])
    for (name, local), scale in zip(gradients, scales, strict=True):
        for part, noise in _with_noise(local, f"{name} {step}"):
            part.copy_(noise.mul_(size * max(scale, typical)).masked_fill_(part == 0, 0).add_(part))


def _writable(named: Named) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in named:
        local = plain_elements(tensor) if tensor.layout is torch.strided else None
        if local is not None and local.is_floating_point() and local.numel():
            # Through `.data`, autograd does not see that a saved tensor has changed.
            yield name, local.data


def _with_noise(local: torch.Tensor, label: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield parts of the tensor with uniform noise of variance 1. Replicas of a tensor get the same noise."""
    generator = torch.Generator(local.device).manual_seed(zlib.crc32(label.encode()))
    for part in _parts(local):
        noise = torch.empty(part.shape, dtype=torch.float32, device=part.device)
        yield part, noise.uniform_(-math.sqrt(3), math.sqrt(3), generator=generator).double()


def _root_mean_square(local: torch.Tensor) -> float:
    norms = torch.stack([torch.linalg.vector_norm(part.double()) for part in _parts(local)])
    return float(torch.linalg.vector_norm(norms)) / math.sqrt(local.numel())


def _parts(local: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows = torch.atleast_1d(local)
    return rows.split(max(1, _CHUNK_ELEMENTS * len(rows) // rows.numel()))  # type: ignore[no-any-return]
