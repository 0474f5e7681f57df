"""What the watches share: when to take a closer look, and which tensors can be read."""

import sys

import torch

from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.recorder import torch_internals

_FIRST_LOOKS = 12
# A prime, so that the looks do not keep falling on the same phase of a loop.
_LOOK_INTERVAL = 31


def is_due(count: int) -> bool:
    """Say whether the `count`th step or backward pass gets the checks that visit every parameter."""
    return count <= _FIRST_LOOKS or count % _LOOK_INTERVAL == 0


def as_number(value: object) -> float | None:
    """Return an optimizer's setting, which may be a tensor, as a real number if it is one."""
    if isinstance(value, torch.Tensor):
        return float(value) if value.numel() == 1 and not value.is_complex() and not value.is_meta else None
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max):
        return float(value)
    return None


def number_or(value: object, default: float) -> float:
    number = as_number(value)
    return default if number is None else number


def readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Return this rank's part of a tensor, if that is dense and holds numbers. Call this inside `unobserved()`."""
    if tensor is None:
        return None
    local = torch_internals.local_shard(tensor)
    if type(local) not in PLAIN_TYPES or local.layout is not torch.strided or local.is_nested or local.is_meta:
        return None
    is_number = local.is_floating_point() and local.element_size() > 1
    return local if is_number and local.numel() and local.untyped_storage().size() else None
