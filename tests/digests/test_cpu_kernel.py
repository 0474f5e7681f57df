import os
import platform
import random
import signal
import struct
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprint.digests import cpu_kernel, kernel_choice
from trainprint.digests.kernel_choice import SlowDigestWarning, host_kernel, to_bytes
from trainprint.digests.reference import reference_digests
from trainprint.digests.tensors import digest

NOISE = torch.frombuffer(bytearray(random.Random(0).randbytes(5_000_000)), dtype=torch.uint8)


def model(data):
    """The stored format, in big integers, sharing nothing with the product."""
    state, stream = 0, []
    while len(stream) < 1025 + len(data) // 4096:
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
        stream.append(z ^ (z >> 31))
    assert stream[0] == 0xE220A8397B1DCDAF
    plain = indexed = keyed = xor = 0
    for i in range((len(data) + 3) // 4):
        word = int.from_bytes(data[4 * i : 4 * i + 4], "little")
        plain += word
        indexed += i * word
        keyed += ((stream[i % 1024] >> 32) | 1) * (stream[1024 + i // 1024] | 1) * word
        xor ^= word << (32 * (i % 2))
    return struct.pack("<4Q", plain % 2**64, indexed % 2**64, keyed % 2**64, xor)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_choice():
    host_kernel.cache_clear()
    yield
    host_kernel.cache_clear()
    kernel_choice.PROBLEMS.clear()


@pytest.mark.parametrize("size", [0, 1, 7, 64, 4096, 4099, 600_001])
def test_kernel_and_reference_equal_the_model(size):
    for tensor in (NOISE[:size], torch.full((size,), 255, dtype=torch.uint8)):
        assert digest(tensor).value == to_bytes(reference_digests([tensor])) == model(tensor.numpy().tobytes())


def test_the_stored_format_has_not_moved():
    assert digest(torch.tensor([1.0, 2.0, 3.0])).value.hex() == (
        "0000c0bf00000000000080c000000000000040843957e6210000c07f00000040"
    )
    assert digest(torch.arange(5000)).value.hex() == (
        "5cb2be0000000000984f9065130000000438404f7b759d1c0000000000000000"
    )
    assert digest(torch.eye(3).to_sparse()).value.hex() == (
        "060080be00000000260080ac090000009696fb73e2ed37f0000000000000803f"
    )


@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 200) | st.integers(0, 300_000)), min_size=1, max_size=5))
def test_kernel_equals_the_reference_at_any_offset_and_length(cuts):
    tensors = [NOISE[start : start + size] for start, size in cuts]
    spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    expected = to_bytes(reference_digests(tensors))
    assert b"".join(host_kernel().digest_span(*span) for span in spans) == expected
    assert host_kernel().digest_spans([number for span in spans for number in span]) == expected


@given(st.integers(1, 12), st.integers(16, 700), st.integers(0, 20))
def test_a_transposed_matrix_has_the_digest_of_its_copy(tiles, columns, offset):
    matrix = NOISE.view(torch.float32)[offset : offset + 16 * tiles * columns].view(columns, -1).T
    assert host_kernel().digest_transposed(matrix.data_ptr(), *matrix.shape) == digest(matrix.contiguous()).value


@pytest.mark.parametrize("shape", [(1031, 512), (512, 1031), (15, 32768), (1024, 1024)])
def test_a_large_view_has_the_digest_of_its_copy(shape):
    matrix = NOISE.view(torch.float32)[: shape[0] * shape[1]].view(shape)
    for view in (matrix.T, matrix[:, :496].T, matrix[:, ::2], matrix[:1].expand(shape).T):
        assert digest(view).value == to_bytes(reference_digests([view.view(torch.int32).contiguous()]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_kernel_for_the_oldest_processor_gives_the_same_value():
    tensor = NOISE[3:300_000]
    assert cpu_kernel.CpuKernel("x86-64").digest_spans([tensor.data_ptr(), tensor.nbytes]) == digest(tensor).value


def test_thread_count_neither_matters_nor_changes(threads):
    expected = to_bytes(reference_digests([NOISE]))
    for count in (1, 2, 3):
        threads(count)
        assert digest(NOISE).value == expected
        assert torch.get_num_threads() == count


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernel stays on one thread")
def test_torch_team_is_found_and_no_thread_is_added(threads):
    assert cpu_kernel._find_torch_team()
    threads(2)
    NOISE.sum()
    before = set(os.listdir("/proc/self/task"))
    digest(NOISE)
    assert set(os.listdir("/proc/self/task")) <= before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("load_again", [False, True])
def test_digest_works_after_a_fork(threads, load_again):
    threads(2)
    expected = digest(NOISE)
    if not (child := os.fork()):
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            if load_again:
                host_kernel.cache_clear()
            code = 0 if digest(NOISE) == expected and host_kernel() else 1
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0


def test_a_wrong_kernel_is_dropped_aloud(monkeypatch, fresh_choice):
    monkeypatch.setattr(cpu_kernel, "word_key", lambda place: 1)
    with pytest.warns(SlowDigestWarning, match="disagrees with the reference"):
        assert digest(NOISE[:99]).value == model(NOISE[:99].numpy().tobytes())


def test_a_missing_library_falls_back_aloud(monkeypatch, fresh_choice):
    monkeypatch.setitem(sys.modules, "trainprint.digests.cpu_kernel", None)
    with pytest.warns(SlowDigestWarning, match="ModuleNotFoundError"):
        assert digest(NOISE[:99]).value == model(NOISE[:99].numpy().tobytes())


def test_a_device_without_triton_falls_back_aloud(monkeypatch, fresh_choice):
    monkeypatch.setitem(sys.modules, "trainprint.digests.gpu_launcher", None)
    with pytest.warns(SlowDigestWarning, match="cuda:3"):
        assert kernel_choice.device_kernel.__wrapped__(torch.device("cuda:3")) is None
