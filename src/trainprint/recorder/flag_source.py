"""Python statements that give another process this one's flags for torch's arithmetic."""

import functools
import sys
from typing import Any

import torch

_BACKEND_FLAGS = (
    *("cuda.matmul.fp32_precision", "cuda.matmul.allow_fp16_accumulation"),
    *(
        "cudnn.enabled",
        "cudnn.benchmark",
        "cudnn.deterministic",
        "cudnn.conv.fp32_precision",
        "cudnn.rnn.fp32_precision",
    ),
    *("mkldnn.enabled", "mkldnn.deterministic"),
    *("mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision", "mkldnn.rnn.fp32_precision"),
)


def flag_statements() -> list[str]:
    backends: Any = torch.backends
    flags = {name: functools.reduce(getattr, name.split("."), backends) for name in _BACKEND_FLAGS}
    for dtype in ("fp16", "bf16"):
        name, matmul = f"allow_{dtype}_reduced_precision_reduction", torch.backends.cuda.matmul
        flags[f"cuda.matmul.{name}"] = (getattr(matmul, name), getattr(matmul, f"{name}_split_k"))
    deterministic, warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    statements = [
        f"torch.set_num_threads({torch.get_num_threads()})",
        f"torch.use_deterministic_algorithms({deterministic}, warn_only={warns})",
        f"torch.set_flush_denormal({flushes_denormals()})",
        *(f"torch.backends.{name} = {value!r}" for name, value in flags.items()),
    ]
    if torch.cuda.is_initialized():
        library = backends.cuda.preferred_blas_library().name.lower()
        statements.append(f"torch.backends.cuda.preferred_blas_library({library!r})")
    return statements


def flushes_denormals() -> bool:
    """`torch.set_flush_denormal` has no getter, and acts on Python's own arithmetic too."""
    return sys.float_info.min / 2 == 0
