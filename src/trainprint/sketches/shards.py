"""Finds the plain elements that this process holds of a tensor, and where they lie in the whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainprint.digests.logical_bytes import UnreadableTensorError, local_tensor


@dataclass(frozen=True)
class Placement:
    shape: Sequence[int]
    offsets: Sequence[int]
    owner: int
    """The rank under which the parts are added up."""
    is_copy: bool = False
    """A lower rank holds the same elements."""
    is_partial_sum: bool = False


def plain_elements(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return this process's elements as real, dense numbers, or None if it has none. Call it inside `unobserved()`."""
    try:
        local = local_tensor(tensor).detach()
    except UnreadableTensorError:
        return None
    if local.is_nested or local.is_quantized or type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    local = local if local.layout is torch.strided else local.to_dense()
    # Sharded training frees a tensor's storage and keeps its shape.
    if local.numel() and not local.untyped_storage().nbytes():
        return None
    return torch.view_as_real(local.resolve_conj()) if local.is_complex() else local


def placement_of(tensor: Any, local: torch.Tensor, rank: int) -> Placement:
    if not hasattr(tensor, "placements"):
        return Placement(local.shape, [0] * local.ndim, rank)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements = tensor.device_mesh, tensor.placements
    _, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    return Placement(
        tensor.shape,
        offsets,
        int(mesh.mesh.min()),
        is_copy=any(each.is_replicate() and at for each, at in zip(placements, mesh.get_coordinate(), strict=True)),
        is_partial_sum=any(each.is_partial() for each in placements),
    )
