"""Triton chooses between its interpreter and its compiler on import, so each test runs this file as a program."""

import importlib.util
import os
import struct
import subprocess
import sys
from unittest import mock

import pytest
import torch

from trainprint.digests import kernel_choice
from trainprint.digests import queue as digest_queue
from trainprint.digests.layouts import FLOAT_FORMATS, Layout
from trainprint.digests.reference import reference_digests
from trainprint.digests.results import Launches

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def run_as_program(function, **variables):
    done = subprocess.run(
        [sys.executable, __file__, function.__name__], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_interpreted_kernel_equals_the_reference():
    run_as_program(interpret, TRITON_INTERPRET="1")


def test_kernels_compile_for_turing_ampere_hopper_and_amd(tmp_path):
    run_as_program(compile_ahead_of_time, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))


def interpret():
    kernel = kernel_choice.tested_triton_kernel(torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (300_000,), dtype=torch.uint8, generator=generator)
    edges = [(0, 0), (0, 1), (0, 16384), (16, 65536), (0, 32769), (0, 0), (2, 70_001), (4, 40_000), (0, 0)]
    drawn = torch.randint(20_000, (8, 2), generator=generator).tolist()
    tensors = [noise[start : start + size] for start, size in edges + drawn]
    tensors += [torch.full((10_000,), -1, dtype=torch.int32), torch.randn(5, 7).T, torch.tensor(True)]
    with mock.patch.multiple(digest_queue, host_kernel=lambda: None, device_kernel=lambda _: kernel):
        queue = digest_queue.DigestQueue()
        queue.add_many(tensors)
        queue.add(noise)
        queue.add_many([noise[:0], noise[:0]])
    expected = [*(tensor.contiguous() for tensor in tensors), noise, noise[:0], noise[:0]]
    assert queue.drain() == kernel_choice.to_bytes(reference_digests(expected))

    values = [torch.randn(20_001, generator=generator).to(dtype)[1:] for dtype in FLOAT_FORMATS]
    spoilt = torch.tensor([1, float("nan"), float("inf")], dtype=torch.bfloat16)
    (group,) = Layout([*values, spoilt]).groups
    result = (launches := Launches()).run_on_group(kernel, "measure_many", group)
    launches.send()
    *sound, (_, count) = struct.iter_unpack("<dq16x", result())
    squares = [each.to(torch.complex128).abs().square().sum().item() for each in values]
    assert (sound, count) == ([(pytest.approx(each, rel=1e-12), 0) for each in squares], 2)


def compile_ahead_of_time():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from trainprint.digests.gpu_kernel import digest_many, digest_one, measure_many
    from trainprint.digests.gpu_launcher import WARPS

    def build(kernel, *target):
        source = ASTSource(kernel, dict.fromkeys(kernel.arg_names, "i64"))
        return triton.compile(source, target=GPUTarget(*target), options={"num_warps": WARPS}).asm

    for kernel, capability in ((digest_one, 80), (digest_many, 90), (measure_many, 75)):
        built = build(kernel, "cuda", capability, 32)
        assert built["cubin"]
        assert "ld.global.v4" in built["ptx"], "the main loop has lost its 16-byte loads"
    assert build(digest_many, "hip", "gfx942", 64)["hsaco"]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
