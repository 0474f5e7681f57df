"""Turns any kind of tensor into the contiguous bytes to digest, without the training noticing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from trainprint.core.errors import UsageError
from trainprint.digests.reference import as_bytes

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_WRAPPERS = 16


class UnreadableTensorError(UsageError):
    """The tensor has no bytes to read."""


class unobserved:
    """Hides operators from modes, transforms, autocast and autograd. Selective checkpointing counts those it sees.

    It is a class since it is entered often, and a generator with a `with` inside takes three times as long.
    """

    def __enter__(self) -> None:
        self._guards: list[Any] = [
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            torch._C._DisableAutocast(),
        ]
        if torch._C._len_torch_dispatch_stack():
            self._guards.append(_disable_current_modes())
        for guard in self._guards:
            guard.__enter__()
        self._was_grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        torch._C._set_grad_enabled(self._was_grad_enabled)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def dtype_and_shape(tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    """Return the digest's dtype and shape; call it inside `unobserved()`. A prefix marks a tensor that is not dense."""
    tensor = local_tensor(tensor)
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_nested:
        return f"nested_{dtype}", (tensor.size(0),)
    if _is_wrapper(tensor):
        dtype = f"wrapped_{dtype}"
    elif _is_sparse(tensor):
        dtype = f"sparse_{dtype}"
    return dtype, tuple(tensor.shape)


def logical_bytes(tensor: torch.Tensor, depth: int = 0) -> torch.Tensor:
    """Return a plain, contiguous view, or else a copy, on the same device. Call it inside `unobserved()`."""
    tensor = local_tensor(tensor)
    if tensor.is_nested:
        rows = tensor.unbind()
        return _joined([*rows, torch.tensor([tuple(row.shape) for row in rows], dtype=torch.int64)], depth)
    if _is_wrapper(tensor):
        return _joined(_inner_tensors(tensor), depth)
    if tensor.is_mkldnn:
        return logical_bytes(tensor.to_dense())
    if _is_sparse(tensor):
        entries = (tensor if tensor.is_sparse else tensor.detach().to_sparse_coo()).detach().coalesce()
        return _joined([entries.indices(), entries.values()], depth)
    if tensor.is_quantized:
        return _joined([tensor.int_repr(), *_quantization(tensor)], depth)
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    _require_memory(tensor)
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    # Copy it as integers, since some dtypes cannot be copied, and a copy of floats need not keep a NaN's payload.
    return tensor.detach().view(_SAME_SIZE_INTEGER.get(tensor.element_size(), tensor.dtype)).contiguous()


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Unwrap a distributed tensor to this process's elements, and refuse a tensor that has no bytes."""
    if not isinstance(tensor, torch.Tensor):
        raise UnreadableTensorError(f"A digest is taken of a torch.Tensor, not of {type(tensor).__name__}.")
    # Classes are matched by name, since importing these classes takes a second.
    classes = {base.__name__ for base in type(tensor).__mro__}
    if "DTensor" in classes:
        return local_tensor(tensor._local_tensor)  # type: ignore[attr-defined]
    if "AsyncCollectiveTensor" in classes:
        return local_tensor(tensor.trigger_wait())  # type: ignore[attr-defined]
    if torch.nn.parameter.is_lazy(tensor):
        raise UnreadableTensorError("A lazy parameter or buffer has no bytes until its module has been called.")
    if isinstance(tensor, FakeTensor) or tensor.is_meta:
        raise UnreadableTensorError("A meta or fake tensor has no bytes to digest.")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise UnreadableTensorError("A tensor inside a torch.func transform, such as vmap, has no bytes of its own.")
    if "FunctionalTensor" in classes or torch._C._functorch.is_legacy_batchedtensor(tensor):
        raise UnreadableTensorError("A tensor that is being traced or batched has no bytes of its own.")
    if tensor.is_nested and tensor.layout == torch.jagged:
        local_tensor(_inner_tensors(tensor)[0])
    return tensor


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout != torch.strided and not tensor.is_mkldnn


def _inner_tensors(wrapper: torch.Tensor) -> list[torch.Tensor]:
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else sorted(vars(wrapper))
    inner = [part for name in names if isinstance(part := getattr(wrapper, name), torch.Tensor)]
    if not inner:
        raise UnreadableTensorError(f"The tensor subclass {type(wrapper).__name__} holds no tensor to digest.")
    return inner


def _quantization(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [torch.tensor(tensor.q_scale(), dtype=torch.float64), torch.tensor(tensor.q_zero_point())]
    axis = torch.tensor(tensor.q_per_channel_axis())
    return [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), axis]


def _joined(parts: Sequence[torch.Tensor], depth: int) -> torch.Tensor:
    if depth >= _MAX_WRAPPERS:
        raise UnreadableTensorError(f"Tensor subclasses are nested more than {_MAX_WRAPPERS} deep.")
    flat = [as_bytes(logical_bytes(part, depth + 1)) for part in parts]
    return torch.cat([part.to(flat[0].device) for part in flat])


def _require_memory(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose storage was freed, as sharded training does while it keeps the shape."""
    if tensor.numel():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + last + 1) * tensor.element_size():
            raise UnreadableTensorError("The tensor's storage has been freed, so it has no bytes to digest.")
