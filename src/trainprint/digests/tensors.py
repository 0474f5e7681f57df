"""The digest of one tensor."""

import torch

from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.digests.logical_bytes import UnreadableTensorError, dtype_and_shape, unobserved
from trainprint.digests.queue import DigestQueue
from trainprint.digests.value import Digest

__all__ = ["UnreadableTensorError", "describe", "digest"]

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype
}


def digest(tensor: torch.Tensor) -> Digest:
    """Return the tensor's bit-exact checksum, which is the same on any device, thread count and memory layout."""
    queue = DigestQueue()
    queue.add(tensor)
    return Digest(*describe(tensor), queue.drain())


def describe(tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    """Return the dtype and shape that the tensor's digest carries."""
    is_plain = type(tensor) in PLAIN_TYPES and not torch._C._is_torch_function_mode_enabled()
    if is_plain and tensor.layout is torch.strided and not tensor.is_nested:
        return _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
    with unobserved():
        return dtype_and_shape(tensor)
