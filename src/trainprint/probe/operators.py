"""The computations that the probe checks. This file imports only torch, since a failure's script holds a copy of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def exact_settings(tf32: bool) -> Iterator[None]:
    """Forbid every narrower accumulator that torch has a switch for."""
    backends: Any = torch.backends
    switches = [
        (backends.cuda.matmul, "allow_tf32", tf32),
        (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
        (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
        (backends.cuda.matmul, "allow_fp16_accumulation", False),
        (backends.cudnn, "allow_tf32", tf32),
        (backends.cudnn, "benchmark", False),
        (backends.cudnn, "deterministic", True),
    ]
    with ExitStack() as restore:
        for owner, name, value in switches:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        # Exact sums need no fixed order, and this flag would rule out kernels that trainings use.
        if torch.are_deterministic_algorithms_enabled():
            restore.callback(torch.use_deterministic_algorithms, True)
            torch.use_deterministic_algorithms(False)
        yield


def expand(table: Tensor, picks: Sequence[Tensor | None], layout: str, device: torch.device) -> Tensor:
    """Build a large tensor by repeating slices of a small one. `picks` has, for each axis, the slices to take."""
    device = torch.device("cpu") if layout in ("host", "pinned") else device
    # Not every device can index its 8-bit floats.
    tensor = (table.view(torch.uint8) if table.itemsize == 1 else table).to(device, copy=True)
    for axis, chosen in reversed(list(enumerate(picks))):
        if chosen is not None:
            tensor = tensor.index_select(axis, chosen.to(device))
    if layout == "transposed":
        tensor = tensor.mT.contiguous().mT
    elif layout == "channels_last":
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    elif layout == "pinned":
        tensor = tensor.pin_memory()
    return tensor.view(table.dtype)


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


def product_to_fp32(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)


def scaled_product(a: Tensor, b: Tensor, scale: Tensor, *, output: str, fast: bool) -> Tensor:
    return torch._scaled_mm(a, b, scale, scale, out_dtype=getattr(torch, output), use_fast_accum=fast)


def linear_input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    inputs = gradient.new_zeros(len(gradient), weight.shape[1], requires_grad=True)
    return torch.autograd.grad(functional.linear(inputs, weight), inputs, gradient)[0]


def linear_weight_gradient(transposed_gradient: Tensor, inputs: Tensor) -> Tensor:
    weight = inputs.new_zeros(len(transposed_gradient), inputs.shape[1], requires_grad=True)
    return torch.autograd.grad(functional.linear(inputs, weight), weight, transposed_gradient.mT)[0]


def convolution(images: Tensor, weight: Tensor) -> Tensor:
    return functional.conv2d(images, weight, padding=1)


def convolution_input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    shape = (len(gradient), weight.shape[1], *gradient.shape[2:])
    found: Tensor = grad.conv2d_input(shape, weight, gradient, padding=1)
    return found


def convolution_weight_gradient(images: Tensor, gradient: Tensor) -> Tensor:
    found: Tensor = grad.conv2d_weight(images, (gradient.shape[1], images.shape[1], 3, 3), gradient, padding=1)
    return found


def attention(queries: Tensor, keys: Tensor, values: Tensor, *, backend: str, causal: bool) -> Tensor:
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return functional.scaled_dot_product_attention(queries, keys, values, scale=1.0, is_causal=causal)


def attention_value_gradient(queries: Tensor, keys: Tensor, gradient: Tensor, *, backend: str, causal: bool) -> Tensor:
    values = torch.ones_like(gradient, requires_grad=True)
    return torch.autograd.grad(attention(queries, keys, values, backend=backend, causal=causal), values, gradient)[0]


def total(terms: Tensor) -> Tensor:
    return terms.sum(-1, dtype=torch.float32)


def running_total(terms: Tensor) -> Tensor:
    return terms.cumsum(-1)


def write(pattern: Tensor) -> Tensor:
    return pattern.clone()


def copy_to_device(pattern: Tensor) -> Tensor:
    return pattern.to(torch.accelerator.current_accelerator(), non_blocking=True)


def copy_to_host(pattern: Tensor, *, pinned: bool) -> Tensor:
    return pattern.to("cpu", non_blocking=pinned)
