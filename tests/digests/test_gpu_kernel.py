"""Triton chooses between its interpreter and its compiler on import, so each test runs this file as a program."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from trainprint.digests import queue as digest_queue
from trainprint.digests.kernel_choice import checked_triton_kernel, to_bytes
from trainprint.digests.reference import reference_digests

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def run_as_program(function, **variables):
    done = subprocess.run(
        [sys.executable, __file__, function.__name__], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_interpreted_kernel_equals_the_reference():
    run_as_program(interpret, TRITON_INTERPRET="1")


def test_kernels_compile_for_ampere_hopper_and_amd(tmp_path):
    run_as_program(compile_ahead_of_time, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
def test_kernel_equals_the_reference_on_a_gpu():
    run_as_program(run_on_a_gpu)


def run_on_a_gpu():
    hold_to_reference(torch.device("cuda", 0))


def hold_to_reference(device):
    kernel = checked_triton_kernel(device)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (300_000,), dtype=torch.uint8, generator=generator).to(device)
    edges = [(0, 0), (0, 1), (0, 16384), (16, 131072), (0, 131073), (0, 0), (2, 140_001), (0, 300_000), (0, 0)]
    drawn = torch.randint(20_000, (12, 2), generator=generator).tolist()
    tensors = [noise[start : start + size] for start, size in edges + drawn]
    tensors.append(torch.full((40_000,), -1, dtype=torch.int32, device=device))
    expected = reference_digests([tensor.cpu() for tensor in tensors])
    assert torch.equal(kernel(tensors).cpu(), expected)
    assert torch.equal(kernel([tensors[7]]).cpu(), expected[7:8])
    assert not kernel([noise[:0], noise[:0]]).any()
    return kernel


def interpret():
    kernel = mock.Mock(wraps=hold_to_reference(torch.device("cpu")))
    tensors = [torch.randn(5, 7).T, torch.randn(3).bfloat16(), torch.tensor(True)]
    with mock.patch.multiple(digest_queue, host_kernel=lambda: None, device_kernel=lambda _: kernel):
        queue = digest_queue.DigestQueue()
        queue.add_many(tensors)
    assert kernel.call_count == 1
    assert queue.drain() == to_bytes(reference_digests([tensor.contiguous() for tensor in tensors]))


def compile_ahead_of_time():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from trainprint.digests.gpu_kernel import WARPS, digest_many, digest_one

    def build(kernel, *target):
        first = {"address": "i64", "size": "i64"} if kernel is digest_one else {"table": "*i64", "count": "i32"}
        source = ASTSource(kernel, first | {"keys": "*i64", "rows": "*i64"})
        return triton.compile(source, target=GPUTarget(*target), options={"num_warps": WARPS}).asm

    for built in (build(digest_one, "cuda", 80, 32), build(digest_many, "cuda", 90, 32)):
        assert built["cubin"]
        assert "ld.global.v4" in built["ptx"], "the main loop has lost its 16-byte loads"
    assert build(digest_many, "hip", "gfx942", 64)["hsaco"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
