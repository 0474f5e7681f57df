"""What decides an operator's bits beside its arguments: the layout of its tensors, and torch's global flags."""

from collections.abc import Sequence
from typing import Any

import torch

from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.recorder.flag_source import flushes_denormals

_VECTOR_BYTES = 64


def kernel_conditions(tensors: Sequence[torch.Tensor]) -> dict[str, str]:
    """Return each condition by its name. A script can change any of them around a single call."""
    backends: Any = torch.backends
    dense = [each for each in tensors if type(each) in PLAIN_TYPES and each.layout is torch.strided]
    dense = [each for each in dense if not each.is_nested]
    onednn = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    conditions = {
        "devices": [each.device.type for each in tensors],
        "strides": [each.stride() for each in dense],
        "alignment": [each.data_ptr() % _VECTOR_BYTES for each in dense],
        "threads": torch.get_num_threads(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "oneDNN flags": [backends.mkldnn.enabled, *(each.fp32_precision for each in onednn)],
        "flushing of denormals": flushes_denormals(),
    }
    if any(each.is_cuda for each in tensors):
        cudnn, matmul = backends.cudnn, backends.cuda.matmul
        conditions["cuDNN flags"] = [
            *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            *(cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision),
        ]
        conditions["cuBLAS flags"] = [
            *(matmul.fp32_precision, matmul.allow_fp16_accumulation, backends.cuda.preferred_blas_library()),
            *(matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
        ]
    return {name: str(value) for name, value in conditions.items()}
