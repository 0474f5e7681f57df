"""What the recorder does for an accelerator, tried on stand-ins. tests/gpu tries the same on a real one."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import trainprint
from trainprint.comparison.runs import compare_stored
from trainprint.core import nccl
from trainprint.core.plan import GRAPH_NOTE, Plan
from trainprint.core.platform import Platform, field_kind
from trainprint.digests import cpu_kernel, kernel_choice
from trainprint.launch.launchers import environment
from trainprint.recorder import clocks, platform
from trainprint.store.store import Store

pytestmark = pytest.mark.filterwarnings("ignore::trainprint.digests.kernel_choice.SlowDigestWarning")


class Graph(TorchDispatchMode):
    """As in CUDA, captured operators do not run, no value can be read, and a replay refills the same memory."""

    def capture_begin(self):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        with torch.no_grad():
            for operator, args, kwargs, outputs in self.calls:
                for kept, computed in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    kept.data.copy_(computed)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a value was read during the capture"
        if operator.is_view or operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        if operator._schema.is_mutable:
            outputs = args[0]
        else:
            outputs = tree_map_only(torch.Tensor, lambda each: each.fill_(math.nan), operator(*args, **kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs


def record(store, *, is_graphed=False, seed=0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(4, 8)

    def step():
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        return loss

    with trainprint.record(model, optimizer, store=store, check_frequency=2) as recording:
        recording.step(step())
        if is_graphed:
            (graph := Graph()).capture_begin()
            loss = step()
            graph.capture_end()
        for number in range(3):
            batch.normal_(generator=torch.Generator().manual_seed(seed * (number == 1) + 10 * number))
            recording.step((graph.replay(), loss)[1] if is_graphed else step())
    return Store(store).run(recording.run_id)


def test_a_graph_is_recorded_at_its_replays_and_never_at_its_capture(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    eager, graphed = record(tmp_path), record(tmp_path, is_graphed=True)
    assert (graphed.losses, graphed.notes, graphed.findings) == (eager.losses, [GRAPH_NOTE], [])
    assert compare_stored(Store(tmp_path), eager, graphed).equal
    place = compare_stored(Store(tmp_path), graphed, record(tmp_path, is_graphed=True, seed=1)).divergence
    assert (place.step, place.kind) == (3, "input")


def test_a_steps_time_is_the_devices_less_the_recorders(monkeypatch):
    """The host's clock plays no part: the device is as far as the work that has been queued."""
    queued_ms = 0

    class Event:
        def __init__(self, *args, **kwargs): ...
        def synchronize(self): ...

        def record(self, stream):
            self.at = queued_ms

        def elapsed_time(self, other):
            return other.at - self.at

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: None)
    clock, steps, reads = clocks.DeviceClock(torch.device("cuda", 0)), [100] * 30 + [250] * 30, []
    for training_ms in steps:
        clock.start("everything", with_stats=False)
        queued_ms += training_ms
        with clock:
            queued_ms += 7
        reads.append(clock.stop())
        queued_ms += 3
        clock.all_launched()
    assert [read() for read in reads] == steps and clock.recording_ms == 10 * len(steps)


@pytest.fixture
def fresh_kernel():
    kernel_choice.host_kernel.cache_clear()
    yield
    kernel_choice.host_kernel.cache_clear()
    kernel_choice.PROBLEMS.clear()


@pytest.mark.parametrize(
    ("trouble", "verdict", "next_step", "words"),
    [
        ("missing", "baselined", "none", "falls back to plain PyTorch"),
        ("steady", "inconclusive", "retry", "Either the device or the kernel's compiler"),
        ("changing", "corrupt", "drain", "changes from one try to the next"),
    ],
)
def test_the_kernels_self_test_reaches_the_verdict(
    tmp_path, monkeypatch, fresh_kernel, trouble, verdict, next_step, words
):
    answers = itertools.count(1, int(trouble == "changing"))

    def digest_spans(kernel, spans):
        if trouble == "missing":
            raise OSError("no compiler")
        return next(answers).to_bytes(32)

    monkeypatch.setattr(cpu_kernel.CpuKernel, "digest_spans", digest_spans)
    monkeypatch.setenv("TRAINPRINT_STORE", str(tmp_path))
    check = trainprint.check(record(tmp_path).run)
    assert (check.verdict, check.next) == (verdict, next_step), check.reason
    assert words in " ".join([check.reason, *check.notes])


def test_strict_mode_fixes_nccls_order_unless_the_user_has(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    strict, free = (environment(Plan("", deterministic_algorithms=each), {}) for each in (True, False))
    assert (strict["NCCL_ALGO"], strict["NCCL_NVLS_ENABLE"], free.get("NCCL_NVLS_ENABLE")) == ("Tree", "0", None)


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_shapes_nccls_rings_is_in_the_platform_only_where_nccl_reduces(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(platform, "_machine_fields", lambda device: {})

    def read():
        return Platform(platform.PlatformReader().read(torch.device("cuda", 0), [], ranks))

    before = read()
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=eth7\nNCCL_PROTO=LL\n")
    changed = {"NCCL_MAX_NCHANNELS": "2", "NCCL_CONF_FILE": str(tmp_path / "nccl.conf"), "LOCAL_WORLD_SIZE": "4"}
    for name, value in (nccl.strict_variables({}) | changed).items():
        monkeypatch.setenv(name, value)
    expected = {"NCCL_ALGO", "NCCL_NVLS_ENABLE", "NCCL_MAX_NCHANNELS", "nccl_conf", "ranks_per_host"}
    assert set(before.changes_to(read())) == (expected if ranks > 1 else set())
    assert all(map(field_kind, read()))
