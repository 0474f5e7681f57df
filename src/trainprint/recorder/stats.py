"""Tensors' norms and non-finite counts, by which drift is measured."""

import math
from collections.abc import Iterable

import torch

from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.queue import PLAIN_TYPES
from trainprint.recorder import torch_internals

TensorStats = tuple[float, int] | torch.Tensor
"""On an accelerator a pair that stays there until `read_stats`, so that measuring waits for nothing."""
_ROW = 4096
_MAX_PLAIN_SUM = 16 * _ROW


def tensor_stats(tensors: Iterable[torch.Tensor]) -> list[TensorStats | None]:
    """Return each tensor's norm and non-finite count, or None if it holds no floating-point numbers."""
    with unobserved():
        return [_stats_of(torch_internals.local_shard(tensor)) for tensor in tensors]


def read_stats(sizes: list[TensorStats]) -> list[tuple[float, int]]:
    with unobserved():
        pairs = [size.tolist() if isinstance(size, torch.Tensor) else size for size in sizes]
    return [(norm, int(nonfinite)) for norm, nonfinite in pairs]


def any_nonfinite(tensors: Iterable[torch.Tensor]) -> bool:
    return any(count for _, count in read_stats([size for size in tensor_stats(tensors) if size is not None]))


def _stats_of(tensor: torch.Tensor) -> TensorStats | None:
    if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.is_mkldnn:
        return None
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.dtype is torch.float4_e2m1fn_x2:
        return None
    norm = _norm(tensor)
    if not tensor.is_cpu:
        return torch.stack([norm.float(), (~_widened(tensor).isfinite()).sum().float()])
    if math.isfinite(value := norm.item()):
        return value, 0
    return _norm(tensor.double()).item(), int((~_widened(tensor).isfinite()).sum())


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    """Compute the norm in rows, since one long fp32 sum loses more digits than the drift that it is to measure."""
    if tensor.numel() > _MAX_PLAIN_SUM:
        flat = _widened(tensor).reshape(-1)
        whole = len(flat) // _ROW * _ROW
        tensor = torch.cat([torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1), flat[whole:]])
    norm: torch.Tensor = torch.linalg.vector_norm(_widened(tensor))
    return norm


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
