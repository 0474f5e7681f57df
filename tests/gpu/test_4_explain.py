import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.steps import Steps
from trainprint.diagnosis.explain import explain
from trainprint.diagnosis.replay import Replayer
from trainprint.store.store import Store

WITH_TF32 = """
    import sys
    import torch

    device = torch.device(sys.argv[1])
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = sys.argv[2] == "tf32"
    if device.type == "cpu" and sys.argv[2] == "tf32":
        torch.set_flush_denormal(True)
    layer = torch.nn.Linear(512, 512, bias=False).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        tokens = torch.randn(2, 4, 64, 64, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
        mixed = torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        inputs = mixed.float().reshape(64, 512).abs() + 1
        layer(inputs * (1 if device.type == "cuda" else 1e-36)).square().mean().backward()
        optimizer.step()
"""


def fill_free_memory(device, value):
    """Leave this value in the memory that the next allocations will get."""
    sizes = [512] * 4000 + [1 << 19] * 40 + [1 << 26]
    return len([torch.full((size,), value, dtype=torch.uint8, device=device) for size in sizes])


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("llama2-7b", {"attention": "auto", "seq_len": 50, "dropout": dropout}) for dropout in (0.0, 0.1)),
        ("encoder", {"attention": "auto", "dropout": 0.0, "seq_len": 12}),
        *((name, {}) for name in ("resnet18", "lstm", "ctr", "mixtral-8x7b")),
    ],
)
def test_no_traced_tensor_depends_on_what_memory_held_before(device, tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    precision = "bf16" if name == "llama2-7b" and device.type == "cuda" else "fp32"
    traces = []
    for value in (37, 74):
        steps = Steps(str(tmp_path), name, device=str(device), precision=precision, batch_size=4, options=options)
        fill_free_memory(device, value)
        steps.take_traced()
        rows = json.loads((tmp_path / "operators-0.json").read_text())
        traces.append([(row["operator"], row["inputs"], row["outputs"]) for row in rows])
    assert len(traces[0]) > 20
    assert [one[0] for one, other in zip(*traces, strict=True) if one != other] == []


def test_explain_passes_attention_and_its_reproducer_keeps_the_flags(jobs, tmp_path):
    """A CPU has no TF32. There the flag that moves the product's bits is the flushing of denormals."""
    good, bad = (jobs.record(jobs.script("tf32", WITH_TF32, each, determinism="off")) for each in ("fp32", "tf32"))
    found = explain(Replayer(jobs.store, Store(tmp_path / "scratch")), bad, good, tmp_path / "kept")
    assert found.operator and found.operator.name == "aten.mm.default", found.reason
    again = subprocess.run([sys.executable, Path(found.reproducer), "2"], capture_output=True, text=True)
    assert again.returncode == 0, again.stdout + again.stderr
