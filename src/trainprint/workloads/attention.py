"""Restricts scaled dot-product attention to one kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainprint.core.errors import UsageError

AttentionKernel = Literal["math", "flash", "efficient", "cudnn", "auto"]

_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@contextmanager
def attention_kernel(kernel: AttentionKernel, *, has_mask: bool = False) -> Iterator[None]:
    """Allow only this kernel, so that torch cannot silently fall back to another. `auto` lets torch choose."""
    if kernel == "auto":
        yield
        return
    try:
        with sdpa_kernel(_BACKENDS[kernel]):
            yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("No available kernel", "No viable backend")):
            raise
        raise UsageError(
            f"workload.attention={kernel} has no kernel for this device, precision, mask and dropout. "
            f"{_remedy(kernel, has_mask)}"
        ) from error


def _remedy(kernel: AttentionKernel, has_mask: bool) -> str:
    if not torch.cuda.is_initialized():
        return "Try workload.dropout=0, precision=bf16 or workload.attention=auto."
    if kernel == "cudnn" and torch.are_deterministic_algorithms_enabled():
        return (
            "torch refuses cuDNN's attention under determinism=strict. Use workload.attention=auto, or determinism=off."
        )
    if kernel == "flash" and has_mask:
        return "This workload passes a mask, which CUDA's flash kernel refuses. Use workload.attention=efficient."
    return "On a GPU, flash and cudnn need precision=bf16 or fp16. With workload.attention=auto, torch chooses."
