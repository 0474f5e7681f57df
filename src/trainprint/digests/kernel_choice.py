"""Picks each device's kernel: the fast one if it agrees with the reference, or else the reference, with a warning."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import torch

from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.reference import reference_digests

DeviceKernel = Callable[[Sequence[torch.Tensor]], torch.Tensor]


class SlowDigestWarning(RuntimeWarning):
    """The fast kernel cannot be used. Digests stay right, but take far longer."""


class HostKernel(Protocol):
    digest_span: Callable[[int, int], bytes]

    def digest_spans(self, spans: Sequence[int]) -> bytes: ...


@cache
def host_kernel() -> HostKernel | None:
    """Return the fast CPU kernel, or None if it cannot load or disagrees with the reference."""
    try:
        from trainprint.digests.cpu_kernel import CpuKernel

        kernel = CpuKernel()
        with unobserved():
            samples = _samples(torch.device("cpu"))
            spans = [(sample.data_ptr(), sample.nbytes) for sample in samples]
            expected = to_bytes(reference_digests(samples))
        _expect(expected, b"".join(kernel.digest_span(*span) for span in spans))
        _expect(expected, kernel.digest_spans([number for span in spans for number in span]))
    except Exception as error:
        _warn("cpu", error)
        return None
    return kernel


@cache
def device_kernel(device: torch.device) -> DeviceKernel:
    """Return the kernel that digests plain, contiguous tensors into rows that stay on `device`."""
    if device.type == "cpu":
        return reference_digests
    try:
        return checked_triton_kernel(device)
    except Exception as error:
        _warn(str(device), error)
        return reference_digests


def checked_triton_kernel(device: torch.device) -> DeviceKernel:
    from trainprint.digests.gpu_kernel import TritonKernel

    with unobserved():
        kernel = TritonKernel(device)
        samples = _samples(device)
        expected = to_bytes(reference_digests([sample.cpu() for sample in samples]))
        _expect(expected, to_bytes(kernel(samples)))
        _expect(expected, b"".join(to_bytes(kernel([sample])) for sample in samples))
    return kernel


def to_bytes(rows: torch.Tensor) -> bytes:
    return rows.cpu().numpy().tobytes()


def _samples(device: torch.device) -> list[torch.Tensor]:
    """Make tensors to test a kernel on: aligned, unaligned, empty, with a partial word, and several blocks long.

    They draw no random number. On the CPU they are too small for torch to start its threads, which hang after a fork.
    """
    count = 2048 if device.type == "cpu" else 20_000
    noise = (torch.arange(1, count + 1, device=device) * 0x5851F42D4C957F2D).view(torch.uint8)
    return [noise, noise[:0], noise[1:4], noise[4:260], noise[3:9002]]


def _expect(expected: bytes, actual: bytes) -> None:
    if actual != expected:
        raise ArithmeticError("it disagrees with the reference")


def _warn(device: str, error: Exception) -> None:
    warnings.warn(
        f"trainprint cannot use its fast digest kernel on {device} ({type(error).__name__}: {error}). "
        "It falls back to plain PyTorch, which gives the same digests far more slowly.",
        SlowDigestWarning,
        stacklevel=2,
    )
