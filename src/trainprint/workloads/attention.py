"""Restricts scaled dot-product attention to one kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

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
def attention_kernel(kernel: AttentionKernel) -> Iterator[None]:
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
            "Try workload.dropout=0, precision=bf16 or workload.attention=auto."
        ) from error
