"""Tests each device's fast kernel at first use. One that fails is dropped for the reference, and that is reported."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch

from trainprint.digests.layouts import Layout
from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.reference import reference_digests
from trainprint.digests.results import Launches

if TYPE_CHECKING:
    from trainprint.digests.gpu_launcher import TritonKernel

Kernel = TypeVar("Kernel")
_REPEATS = 8


class SlowDigestWarning(RuntimeWarning):
    """The fast kernel cannot be used. Digests stay right, but take far longer."""


class Failure(Enum):
    UNAVAILABLE = auto()
    """The kernel cannot be built or loaded."""
    STEADILY_WRONG = auto()
    """Either its compiler or the device is at fault."""
    FAULTY_DEVICE = auto()


@dataclass(frozen=True)
class KernelProblem:
    failure: Failure
    message: str


PROBLEMS: dict[str, KernelProblem] = {}
"""By device. The recorder hands them on to the verdict."""


class HostKernel(Protocol):
    digest_span: Callable[[int, int], bytes]

    def digest_spans(self, spans: Sequence[int]) -> bytes: ...

    def digest_transposed(self, address: int, rows: int, columns: int) -> bytes: ...


@cache
def host_kernel() -> HostKernel | None:
    """Return the fast CPU kernel, or None if it cannot be used."""

    def load() -> HostKernel:
        from trainprint.digests.cpu_kernel import CpuKernel

        return CpuKernel()

    def digest_both_ways(kernel: HostKernel, samples: list[torch.Tensor]) -> bytes:
        singly = b"".join(kernel.digest_span(sample.data_ptr(), sample.nbytes) for sample in samples)
        return singly + kernel.digest_spans(Layout(samples).groups[0].spans)

    return _tested(torch.device("cpu"), load, digest_both_ways)


@cache
def device_kernel(device: torch.device) -> "TritonKernel | None":
    """Return an accelerator's fast kernel, or None if it cannot be used."""
    return None if device.type == "cpu" else tested_triton_kernel(device)


def tested_triton_kernel(device: torch.device) -> "TritonKernel | None":
    def load() -> "TritonKernel":
        from trainprint.digests.gpu_launcher import TritonKernel

        return TritonKernel(device)

    def digest_both_ways(kernel: "TritonKernel", samples: list[torch.Tensor]) -> bytes:
        launches = Launches()
        results = [launches.digest_span(kernel, sample.data_ptr(), sample.nbytes) for sample in samples]
        results.append(launches.run_on_group(kernel, "digest_many", Layout(samples).groups[0]))
        launches.send()
        return b"".join(result() for result in results)

    return _tested(device, load, digest_both_ways)


def to_bytes(rows: torch.Tensor) -> bytes:
    return rows.cpu().numpy().tobytes()


def _tested(
    device: torch.device, load: Callable[[], Kernel], digest_both_ways: Callable[[Kernel, list[torch.Tensor]], bytes]
) -> Kernel | None:
    PROBLEMS.pop(str(device), None)
    try:
        with unobserved():
            kernel, samples = load(), _samples(device)
            expected = to_bytes(reference_digests([sample.cpu() for sample in samples]))
            if (answer := digest_both_ways(kernel, samples)) == 2 * expected:
                return kernel
            is_steady = all(digest_both_ways(kernel, samples) == answer for _ in range(_REPEATS))
            problem = _wrong_answer(device, is_steady, to_bytes(reference_digests(samples)) == expected)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        problem = KernelProblem(
            Failure.UNAVAILABLE,
            f"trainprint cannot use its fast digest kernel on {device} ({cause}). "
            "It falls back to plain PyTorch, which gives the same digests far more slowly.",
        )
    PROBLEMS[str(device)] = problem
    warnings.warn(problem.message, SlowDigestWarning, stacklevel=3)
    return None


def _wrong_answer(device: torch.device, is_steady: bool, is_torch_right: bool) -> KernelProblem:
    """The digest is integer arithmetic, so no order of summation can explain a wrong answer."""
    fact = f"In its self-test on {device}, the digest's kernel disagrees with the reference"
    if not is_steady:
        return KernelProblem(Failure.FAULTY_DEVICE, f"{fact}, and its answer changes from one try to the next.")
    if not is_torch_right:
        return KernelProblem(Failure.FAULTY_DEVICE, f"{fact}, and torch's own integer arithmetic there is wrong too.")
    return KernelProblem(
        Failure.STEADILY_WRONG,
        f"{fact}, in the same way each time. Either the device or the kernel's compiler is at fault: if other nodes "
        "with this software pass, it is the device.",
    )


def _samples(device: torch.device) -> list[torch.Tensor]:
    """Make tensors to test a kernel on: aligned, unaligned, empty, with a partial word, and several blocks long.

    They draw no random number. On the CPU they are too small for torch to start its threads, which hang after a fork.
    """
    count = 2048 if device.type == "cpu" else 20_000
    noise = (torch.arange(1, count + 1, device=device) * 0x5851F42D4C957F2D).view(torch.uint8)
    return [noise, noise[:0], noise[1:4], noise[4:9260], noise[3:9002]]
