import math
import struct

import pytest
import torch

import trainprint
from trainprint.digests.kernel_choice import PROBLEMS, device_kernel, host_kernel, to_bytes
from trainprint.digests.queue import DigestQueue
from trainprint.digests.reference import reference_digests
from trainprint.recorder.stats import tensor_stats

DTYPES = sorted({each for each in vars(torch).values() if type(each) is torch.dtype and "q" not in str(each)}, key=str)
NOISE = torch.randint(256, (3 << 20,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def reference(*tensors):
    return to_bytes(reference_digests(tensors))


def test_the_fast_kernel_passes_its_self_test(device):
    assert host_kernel() if device.type == "cpu" else device_kernel(device), PROBLEMS


def test_every_dtype_has_the_references_digest(device):
    for dtype in DTYPES:
        raw = NOISE[: 1001 * 3 * dtype.itemsize] % (2 if dtype is torch.bool else 255)
        matrix = raw.to(device).view(dtype).view(1001, 3)
        transposed = raw.view(1001, 3, -1).transpose(0, 1).contiguous()
        assert trainprint.digest(matrix).value == reference(raw), dtype
        assert trainprint.digest(matrix.T).value == reference(transposed), dtype


def test_odd_and_unaligned_sizes_have_the_references_digest(device):
    sizes = [0, 1, 3, 4095, 4096, 16385, 32768, 32769, 262147, 2_000_001]
    cuts = [slice(start, start + size) for start in (0, 1, 2, 4, 8, 16) for size in sizes]
    on_device, queue = NOISE.to(device), DigestQueue()
    for cut in cuts:
        queue.add(on_device[cut])
    # An optimizer keeps its step counts on the CPU, among tensors on the device.
    queue.add_many([(on_device if position % 3 else NOISE)[cut] for position, cut in enumerate(cuts)])
    assert queue.drain() == 2 * reference(*(NOISE[cut] for cut in cuts))


def test_a_tensor_of_over_2_to_the_31_elements(device):
    """Beyond 2^32 too, if there is room. On a CPU the reference would take minutes, so the tensor is small there."""
    count = 2**23 if device.type == "cpu" else 2**32 if torch.cuda.mem_get_info(device)[0] > 2**33 else 2**31
    tensor = NOISE.to(device).repeat(count // len(NOISE) + 2)[: count + 4101]
    (queue := DigestQueue()).add_many([tensor[:5], tensor])
    before = trainprint.digest(tensor).value
    assert before == queue.drain()[32:] == reference(tensor)
    tensor[-1] ^= 4
    sums = [struct.unpack("<4Q", each) for each in (before, trainprint.digest(tensor).value)]
    assert (sums[1][1] - sums[0][1]) % 2**64 == (sums[1][0] - sums[0][0]) * ((len(tensor) - 1) // 4) % 2**64 != 0


def test_a_digest_takes_its_place_in_each_stream(device):
    module, queue, expected = torch.get_device_module(device), DigestQueue(), b""
    streams = [module.Stream() for _ in range(3)]
    tensors = [torch.zeros(100_000, device=device) for _ in streams]
    module.synchronize()
    for value in range(1, 4):
        for stream, tensor in zip(streams, tensors, strict=True):
            with module.stream(stream):
                if device.type == "cuda":
                    torch.cuda._sleep(20_000_000)
                queue.add(tensor.fill_(value))
                queue.add_many([tensor, tensor[1:]])
                tensor.zero_()
            host = torch.full((100_000,), float(value))
            expected += reference(host, host, host[1:])
    assert queue.drain() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2])
def test_norms_and_counts_of_nan(device, dtype):
    values = torch.randn(700, 3001, generator=torch.Generator().manual_seed(0)).to(dtype)
    spoilt = values.to(torch.float32, copy=True)
    spoilt[0, 0], spoilt[-1, -1], spoilt[5, 7] = math.nan, math.inf, -math.inf
    views = (
        lambda each: each,
        lambda each: each.T,
        lambda each: each[:, ::2],
        lambda each: each[1],
        lambda each: each[0, 0],
    )
    on_device = values.to(device)
    *sound, (norm, count), integers = tensor_stats(
        [*(view(on_device) for view in views), spoilt.to(dtype).to(device), torch.arange(3, device=device)]
    )
    assert sound == [(pytest.approx(view(values).double().norm().item(), rel=1e-6), 0) for view in views]
    assert math.isnan(norm) and count == 3 and integers is None


def test_norms_take_a_fixed_amount_of_memory(device):
    """It counts the largest allocation that any operator makes."""
    logits = torch.ones(6, 4096, 4096 if device.type == "cuda" else 1024, dtype=torch.bfloat16, device=device)
    logits[0, 0, 0] = math.inf
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        stats = tensor_stats([logits, logits.transpose(0, 2), logits[:, :-1]])
    assert [count for _, count in stats] == [1, 1, 1]
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert 0 < largest <= 32 << 20
