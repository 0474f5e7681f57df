import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainprint.digests import queue as digest_queue
from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import UnreadableTensorError, describe, digest
from trainprint.digests.value import Location, locate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")

ALL_DTYPES = {dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
DTYPES = sorted((dtype for dtype in ALL_DTYPES if not str(dtype).startswith("torch.q")), key=str)
MATRIX = torch.tensor([[0.0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 0], [0, 0, 0, 5]])


class Pair(torch.Tensor):
    """A wrapper subclass, as quantized and FP8 tensors are."""

    def __new__(cls, values, scale):
        wrapper = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        wrapper.codes, wrapper.scale = values, scale
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("the digest ran an operator on the wrapper")


class FlattenedPair(Pair):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None


def freed(offset):
    tensor = torch.ones(64)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_layout_digests_as_its_logical_bytes(dtype):
    raw = torch.frombuffer(bytearray(random.Random(0).randbytes(105 * dtype.itemsize)), dtype=torch.uint8)
    tensor, by_byte = raw.view(dtype).view(3, 5, 7), raw.view(3, 5, 7, dtype.itemsize)
    for cut in (
        lambda t: t,
        lambda t: t[1:],
        lambda t: t[1, 2, 3],
        lambda t: t[:0],
        lambda t: t[:1, :1, 2],
        lambda t: t[:, ::2, 1:],
        lambda t: t.transpose(0, 2),
        lambda t: t[:1].expand(4, *t.shape[1:]),
    ):
        found = digest(cut(tensor))
        assert found.value == digest(cut(by_byte).contiguous()).value
        assert (found.dtype, found.shape) == (str(dtype).removeprefix("torch."), cut(tensor).shape)


def test_digests_are_hashable_and_tell_dtype_shape_and_signed_zero():
    zeros = torch.zeros(4)
    assert len({digest(each) for each in (zeros, zeros.clone(), zeros.int(), zeros.view(2, 2), zeros[:3], -zeros)}) == 5


def test_lazy_views_and_other_storage_equal_the_plain_tensor():
    numbers = torch.complex(MATRIX + 1, MATRIX + 2)
    assert digest(numbers.conj()) == digest(numbers.conj_physical()) != digest(numbers)
    assert digest(torch._neg_view(MATRIX)) == digest(-MATRIX)
    assert digest(torch._efficientzerotensor(5)) == digest(torch.zeros(5))
    assert digest(MATRIX.as_subclass(type("Tagged", (torch.Tensor,), {}))) == digest(MATRIX)
    assert digest(torch.nn.Parameter(MATRIX).T) == digest(MATRIX.T)
    if torch.backends.mkldnn.is_available():
        assert digest(MATRIX.to_mkldnn()) == digest(MATRIX)
    with torch.inference_mode():
        assert digest(MATRIX.clone().T) == digest(MATRIX.T)


def test_sparse_layouts_agree_and_are_never_located():
    expected = digest(MATRIX.to_sparse())
    assert (expected.dtype, expected.shape) == ("sparse_float32", (4, 4))
    others = MATRIX.to_sparse_csr(), MATRIX.to_sparse_csc(), MATRIX.to_sparse_bsr((1, 1)), MATRIX.to_sparse_bsc((1, 1))
    assert {digest(other) for other in others} == {expected}
    changed = digest(MATRIX.where(MATRIX != 4, -4).to_sparse())
    assert changed != expected != digest(MATRIX.roll(1, 0).to_sparse())
    assert locate(expected, changed) == Location()


def test_uncoalesced_equals_coalesced_and_is_neither_changed_nor_densified():
    huge = torch.sparse_coo_tensor([[7, 2, 7]], torch.ones(3, 4), (10**15, 4))
    assert digest(huge) == digest(huge.coalesce())
    assert not huge.is_coalesced()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_tell_values_and_where_rows_end(layout):
    def nested(values, cut):
        return digest(torch.nested.nested_tensor([values[:cut], values[cut:]], layout=layout))

    assert nested(MATRIX, 1) == nested(MATRIX.clone(), 1)
    assert len({nested(MATRIX, 1), nested(MATRIX, 2), nested(MATRIX + 1, 1)}) == 3
    assert (nested(MATRIX, 1).dtype, nested(MATRIX, 1).shape) == ("nested_float32", (2,))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantized_tensors_count_their_scale_and_are_located(dtype):
    def quantized(values, scale):
        return digest(torch.quantize_per_tensor(values * scale, scale, 0, dtype))

    assert locate(quantized(MATRIX, 1.0), quantized(MATRIX.where(MATRIX != 4, 6), 1.0)) == Location([2, 2], 1)
    assert quantized(MATRIX, 1.0) != quantized(MATRIX, 2.0)
    assert locate(quantized(MATRIX, 1.0), quantized(MATRIX, 2.0)) == Location()


def test_packed_and_per_channel_quantization():
    for make in (
        lambda values: torch.quantize_per_tensor(values, 1.0, 0, torch.quint4x2),
        lambda values: torch.quantize_per_channel(values, torch.ones(4), torch.zeros(4).long(), 0, torch.qint8),
    ):
        assert digest(make(MATRIX)) == digest(make(MATRIX)) != digest(make(MATRIX + 1))


@pytest.mark.parametrize("wrapper", [Pair, FlattenedPair])
def test_a_wrapper_digests_all_that_it_holds(wrapper):
    one, two = torch.tensor(1.0), torch.tensor(2.0)
    first, same, *others = (digest(wrapper(*parts)) for parts in [(MATRIX, one)] * 2 + [(MATRIX, two), (-MATRIX, one)])
    assert first == same and first not in others
    assert first.dtype == "wrapped_float32"


def test_distributed_tensors_digest_as_this_ranks_elements():
    from torch.distributed import _functional_collectives
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        shard = DTensor.from_local(MATRIX, mesh, [Shard(0)], shape=torch.Size((8, 4)), stride=(4, 1))
        pending = _functional_collectives.all_reduce(MATRIX, "sum", dist.group.WORLD)
        assert type(pending).__name__ == "AsyncCollectiveTensor"
        assert digest(shard) == digest(torch.nn.Parameter(shard)) == digest(pending) == digest(MATRIX)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(9, device="meta")[2:],
        fake,
        torch.nn.UninitializedParameter,
        torch.nn.UninitializedBuffer,
        lambda: freed(0),
        lambda: freed(8),
        lambda: torch._to_functional_tensor(MATRIX),
        lambda: Pair(MATRIX.to("meta"), None),
        lambda: [1.0],
    ],
)
def test_a_tensor_without_bytes_is_refused_and_queues_nothing(make):
    queue = DigestQueue()
    queue.add(MATRIX)
    for attempt in (digest, queue.add, lambda tensor: queue.add_many([MATRIX, MATRIX.T, tensor])):
        with pytest.raises(UnreadableTensorError):
            attempt(make())
    assert queue.drain() == digest(MATRIX).value


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform_only_its_own_tensors_are_refused(transform):
    transposed = MATRIX.T
    expected = digest(transposed)

    def function(row):
        with pytest.raises(UnreadableTensorError):
            digest(row)
        assert digest(transposed) == expected
        return row.sum()

    transform(function)(MATRIX)


def test_no_mode_and_no_generator_notices_a_digest():
    seen = []

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    weight = torch.nn.Parameter(MATRIX.clone())
    tensors = [weight, weight.T, MATRIX.to_sparse_csr(), MATRIX.cfloat().conj()]
    expected, state = [digest(tensor) for tensor in tensors], torch.get_rng_state()
    for mode in (
        type("Functions", (TorchFunctionMode,), {"__torch_function__": watch})(),
        type("Operators", (TorchDispatchMode,), {"__torch_dispatch__": watch})(),
        torch.autocast("cpu"),
        torch.device("meta"),
    ):
        with mode:
            assert [digest(tensor) for tensor in tensors] == expected
            assert describe(weight) == ("float32", (4, 4))
    assert not seen
    assert weight._version == 0 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("deferred", [False, True])
@given(st.lists(st.lists(st.sampled_from(range(4)), max_size=4), max_size=5))
def test_queue_keeps_order_and_the_bits_at_the_time_of_adding(deferred, calls):
    matrix = MATRIX.clone()
    kinds = [matrix, matrix.T, matrix[2], matrix[:0]]
    with pytest.MonkeyPatch.context() as patch:
        if deferred:  # The path that an accelerator's tensors take.
            patch.setattr(digest_queue, "host_kernel", lambda: None)
        queue = DigestQueue()
    expected = b""
    for call in calls:
        tensors = [kinds[kind] for kind in call]
        expected += b"".join(digest(tensor).value for tensor in tensors)
        queue.add(*tensors) if len(tensors) == 1 else queue.add_many(tensors)
        matrix += 1
    assert queue.drain() == expected
    assert queue.drain() == b""
