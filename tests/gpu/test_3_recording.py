import contextlib
import math
import time

import pytest
import torch
from torch import nn

import trainprint
from trainprint.comparison.runs import compare_stored
from trainprint.store.store import Store

pytestmark = pytest.mark.usefixtures("strict")
STEPS = 5


class Loop:
    """A user's own loop, in the ways that people write one for a GPU."""

    def __init__(self, device, way):
        torch.manual_seed(0)
        self.device, self.way = device, way
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten(), nn.Dropout(0.1)]
        self.model = nn.Sequential(*layers, nn.Linear(8 * 14 * 14, 10)).to(device)
        if way == "channels last":
            self.model.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=way == "fused" or None)
        self.scaler = torch.amp.GradScaler(device.type, enabled=way == "fp16")
        self.forward = self.model
        if way.startswith("compiled"):
            torch.compiler.reset()
            mode = "reduce-overhead" if way.endswith("graphs") else None
            self.forward = torch.compile(
                self.model, **{"mode": mode} if device.type == "cuda" else {"backend": "eager"}
            )

    def step(self, before_backward=lambda loss: loss):
        images, labels = torch.randn(4, 3, 16, 16, device=self.device), torch.randint(10, (4,), device=self.device)
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(self.way)
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            loss = before_backward(nn.functional.cross_entropy(self.forward(images), labels))
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach().clone()

    @contextlib.contextmanager
    def stream(self):
        module = torch.get_device_module(self.device)
        module.synchronize()
        with module.stream(module.Stream()) if self.way == "side stream" else contextlib.nullcontext():
            yield
        module.synchronize()

    def record(self, store, take_step=lambda loop, step: loop.step()):
        with trainprint.record(self.model, self.optimizer, store=store, check_frequency=2) as recording, self.stream():
            for step in range(1, STEPS + 1):
                recording.step(take_step(self, step))
        return Store(store).run(recording.run_id)

    def weights(self):
        return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}


@pytest.mark.parametrize(
    "way", ["plain", "bf16", "fp16", "fused", "channels last", "side stream", "compiled", "compiled to graphs"]
)
def test_recording_changes_no_bit_and_stores_the_true_digests(device, tmp_path, way):
    bare = Loop(device, way)
    with bare.stream():
        losses = [bare.step() for _ in range(STEPS)]
    run = (recorded := Loop(device, way)).record(tmp_path)
    assert run.complete and run.losses == [loss.item() for loss in losses] and not run.findings
    torch.testing.assert_close(recorded.weights(), bare.weights(), rtol=0, atol=0)
    rows = trainprint.trace(run.run, store=tmp_path).to_pylist()
    stored = {
        row["tensor"]: row["digest"] for row in rows if row["step"] == STEPS and row["kind"] in ("weight", "buffer")
    }
    assert stored == {name: trainprint.digest(tensor).value.hex() for name, tensor in bare.weights().items()}
    assert any("torch.compile" in note for note in run.notes) or not way.startswith("compiled")


def test_a_side_stream_has_the_trace_of_the_default_stream(device, tmp_path):
    assert len({Loop(device, way).record(tmp_path).fingerprint for way in ("plain", "side stream")}) == 1


def test_the_first_nan_is_dated(device, tmp_path):
    run = Loop(device, "plain").record(
        tmp_path, lambda loop, step: loop.step(lambda loss: loss + (loss * 0).sqrt() if step == 3 else loss)
    )
    assert math.isfinite(run.losses[2]) and (run.first_nonfinite.step, run.first_nonfinite.kind) == (3, "gradient")


def test_step_time_is_the_devices_and_a_slow_device_shows(device, tmp_path):
    """The delay is queued on the device, and the host goes on at once, as it does when a card is throttled."""
    delay = (lambda: torch.cuda._sleep(200_000_000)) if device.type == "cuda" else (lambda: time.sleep(0.05))

    def delayed(loop, step):
        return loop.step(lambda loss: (delay(), loss)[1])

    sound, slow = Loop(device, "plain").record(tmp_path), Loop(device, "plain").record(tmp_path, delayed)
    assert compare_stored(Store(tmp_path), sound, slow).equal
    assert min(slow.timed_steps) > 40


GRAPHED = """
    import sys
    import torch

    device, way = torch.device(sys.argv[1]), sys.argv[2]
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), capturable=device.type == "cuda")
    inputs, labels = torch.randn(32, 64, device=device), torch.randint(8, (32,), device=device)

    def eager_step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    step = eager_step
    if device.type == "cuda" and way == "callables":
        model = torch.cuda.make_graphed_callables(model, (inputs.clone(),))
    module = torch.get_device_module(device)
    module.synchronize()
    with module.stream(module.Stream()):
        for _ in range(3):
            step()
    module.synchronize()
    if device.type == "cuda" and way == "whole":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            eager_step()
        step = graph.replay
    for _ in range(4):
        inputs.normal_()
        step()
"""


def test_cuda_graphs_repeat_and_a_flip_in_a_replay_is_placed(jobs, device):
    """A CPU has no graphs, and takes the same steps one operator at a time."""
    eager = jobs.record(jobs.script("graphs", GRAPHED, "eager"))
    check = jobs.run(jobs.script("graphs", GRAPHED, "whole"))
    assert check.verdict == "baselined" and not check.findings, check.reason
    assert any("CUDA graphs" in note for note in check.notes) == (device.type == "cuda")
    whole = jobs.store.run(check.run)
    assert whole.last_step == 7 and compare_stored(jobs.store, eager, whole).equal
    fault = {"step": 6, "kind": "weight", "tensor": "0.weight", "index": [3, 4], "bit": 9}
    place = compare_stored(
        jobs.store, whole, jobs.record(jobs.script("graphs", GRAPHED, "whole", fault=fault))
    ).divergence
    assert (place.step, place.tensor, list(place.index), place.bit) == (6, "0.weight", [3, 4], 9)


def test_graphed_callables_repeat(jobs):
    check = jobs.run(jobs.script("callables", GRAPHED, "callables"))
    assert check.verdict == "baselined" and not check.findings, check.reason
