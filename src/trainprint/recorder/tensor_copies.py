"""Copies that keep a tensor's strides and alignment, since those choose an operator's kernel, and so its bits.

Call these inside `unobserved()`, on dense tensors.
"""

import torch
from torch import Tensor

_HOST_ALIGNMENT, _DEVICE_ALIGNMENT = 64, 256


def span_of(tensor: Tensor) -> int:
    """Count the elements from the tensor's first to its last, with the gaps between them."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def empty_with_layout(tensor: Tensor) -> Tensor:
    offset = tensor.data_ptr() % (_HOST_ALIGNMENT if tensor.is_cpu else _DEVICE_ALIGNMENT) // tensor.element_size()
    if not offset:
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    return tensor.new_empty(offset + span_of(tensor)).as_strided(tensor.shape, tensor.stride(), offset)


def copy_with_layout(tensor: Tensor) -> Tensor:
    copy = empty_with_layout(tensor)
    without_repeats(copy).copy_(without_repeats(tensor))
    return copy


def without_repeats(tensor: Tensor) -> Tensor:
    """Undo `expand`."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view that is contiguous if the tensor has no gaps."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def is_dense(tensor: Tensor) -> bool:
    """Say whether the tensor's strides, and nothing else, say where its values are."""
    if tensor.layout is not torch.strided or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor()
    return not (is_special or tensor.is_conj() or tensor.is_neg())
