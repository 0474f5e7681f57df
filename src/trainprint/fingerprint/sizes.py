"""A tensor's norm and non-finite count, by which drift is sized."""

import math
from collections.abc import Iterable

import torch

from trainprint.fingerprint import torch_internals
from trainprint.fingerprint.logical_bytes import unobserved

Size = tuple[float, int] | torch.Tensor
"""On an accelerator a pair that stays there until `read_sizes`, so that measuring waits for nothing."""
_ROW = 4096


def measure(tensor: torch.Tensor) -> Size | None:
    """None for a tensor that holds no floating-point numbers of its own."""
    tensor = torch_internals.local_shard(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_mkldnn:
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()) or "x2" in str(tensor.dtype):
        return None
    with unobserved():
        if tensor.layout != torch.strided:
            tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
        flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
        if flat.element_size() < 4:
            flat = flat.float()
        norm = _norm(flat)
        if not flat.is_cpu:
            return torch.stack([norm.float(), (~flat.isfinite()).sum().float()])
        if math.isfinite(value := norm.item()):
            return value, 0
        return _norm(flat.double()).item(), int((~flat.isfinite()).sum())


def read_sizes(sizes: list[Size]) -> list[tuple[float, int]]:
    with unobserved():
        pairs = [size.tolist() if isinstance(size, torch.Tensor) else size for size in sizes]
    return [(norm, int(nonfinite)) for norm, nonfinite in pairs]


def any_nonfinite(tensors: Iterable[torch.Tensor]) -> bool:
    return any(count for _, count in read_sizes([size for size in map(measure, tensors) if size is not None]))


def _norm(flat: torch.Tensor) -> torch.Tensor:
    """In rows: one long fp32 sum loses more digits than the drift that it is there to size."""
    whole = len(flat) // _ROW * _ROW
    if whole > _ROW:
        flat = torch.cat([torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1), flat[whole:]])
    norm: torch.Tensor = torch.linalg.vector_norm(flat)
    return norm
