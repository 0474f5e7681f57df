"""Attention in which each query picks exactly one key, so that the output is a selection of the values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from trainprint.probe import operators
from trainprint.probe.hardware import why_unsupported
from trainprint.probe.problem import BF16, FP16, FP32, TF32, Case, Format, Problem, Tiled, floats, picks

# A query's own key scores 0, and every other at most -2 * _SHARPNESS, whose exponential is 0 in fp32. A best score
# other than 0 would not do: fused kernels multiply it by log2(e), which rounds.
_SHARPNESS = 128
# A score adds at most 127 terms of _SHARPNESS, and takes away at most twice as much.
_SCORE_BITS = 15
_APPROXIMATION = "a softmax with an approximate exponential"
_ROUNDING = 2.0**-4
_BACKENDS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION", "math": "MATH"}


@dataclass(frozen=True)
class Attention:
    format: Format
    backend: str
    shape: tuple[int, int, int]
    """The heads, the length and the width of a head."""
    is_causal: bool = False
    is_backward: bool = False

    def draw(self, random: np.random.Generator) -> Problem:
        heads, length, width = self.shape
        keys = random.integers(0, 2, (length, width), np.int8)
        # The first columns spell each key's own number, so that no two keys are equal.
        digits = length.bit_length()
        keys[:, :digits] = random.permutation(length)[:, None] >> np.arange(digits) & 1
        keys = keys * np.int8(2) - np.int8(1)
        keys[:, -1] = 1
        chosen = random.integers(np.arange(length) + 1) if self.is_causal else random.permutation(length)
        queries = keys[chosen].astype(np.int32) * _SHARPNESS
        queries[:, -1] = -_SHARPNESS * (width - 1)
        # Fused kernels multiply fp32 on TF32 tensor cores.
        bits = min(self.format.bits, TF32.bits)
        values = random.integers(1, 2**bits, (2, length, width), np.int32)
        values[1] *= -1
        answer = values[:, np.argsort(chosen) if self.is_backward else chosen]
        one, either = picks(random, 1, heads), picks(random, 2, heads)
        *operands, right = (
            Tiled(floats(table[None], self.format.dtype), (None, own))
            for table, own in [(queries[None], one), (keys[None], one), (values, either), (answer, either)]
        )
        operator = operators.attention_value_gradient if self.is_backward else operators.attention
        options = {"backend": _BACKENDS[self.backend], "causal": self.is_causal}
        return Problem(operator, tuple(operands), right, options, rounding=2**bits * _ROUNDING)


def attention_cases(device: torch.device) -> Iterator[Case]:
    is_cpu = device.type == "cpu"
    shape = (4, 256, 64) if is_cpu else (64, 4096, 128)
    fused = ["flash", "efficient", "cudnn"] if device.type == "cuda" else ["flash"]
    variants = [
        ("math", Attention(FP32, "math", shape if is_cpu else (16, 2048, 128))),
        ("flash" if is_cpu else "efficient", Attention(FP32, "flash" if is_cpu else "efficient", shape)),
    ]
    for backend in fused:
        variants += [
            (backend, Attention(BF16, backend, shape)),
            (f"{backend} causal", Attention(FP16, backend, shape, is_causal=True)),
            (f"{backend} value gradient", Attention(BF16, backend, shape, is_backward=True)),
        ]
    for variant, each in variants:
        unsupported = why_unsupported(each.format.name, device)
        yield Case("attention", each.format.name, variant, each.draw, _SCORE_BITS, 0.5, _APPROXIMATION, unsupported)
