"""A program written against the first release. It runs under that release, and then under today's code.

It works in the current folder, and writes what each command printed to the JSON file that its argument names.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import sys
from pathlib import Path

import trainprint
from trainprint.cli.main import main

SCRIPT = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(20, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(8, 20)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LOOP = """
import torch, trainprint
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with trainprint.record(model, optimizer, name="loop", node="first", check_frequency=2) as recorder:
    for batch in torch.randn(3, 4, 8):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        recorder.step(loss)
"""
OWN_WORKLOAD = """
_target_: trainprint.workloads.lstm.Lstm
presets: {steps: 3, epochs: null, batch_size: 2, warmup: 1, seed: 1, check_frequency: 20}
input_size: 8
hidden_size: 8
num_layers: 1
num_classes: 4
seq_len: 4
bidirectional: false
sample_count: 16
learning_rate: 0.01
"""
WORKLOAD = ["--config-dir", "conf", "workload=own", "node=first"]


def command(*words):
    split = words.index("--") if "--" in words else len(words)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*words[:split], "--json", *words[split:]])
    return json.loads(out.getvalue())


def train(verb, *words):
    return command(verb, "orchestrator=none", *words)


def record_own_loop():
    names = {}
    exec(LOOP, names)
    return names["recorder"].run_id


def python_calls(first, second):
    import torch

    from trainprint.workloads import base

    comparison = trainprint.compare(first, second)
    public = {name: getattr(trainprint, name) for name in trainprint.__all__ if name != "TrainprintError"}
    classes = {name: kind for name, kind in vars(base).items() if getattr(kind, "__module__", "") == base.__name__}
    return {
        "names": dict.fromkeys(trainprint.__all__),
        "arguments": {name: dict.fromkeys(inspect.signature(call).parameters) for name, call in public.items()},
        "workload_classes": {
            name: dict.fromkeys(member for member in vars(kind) if not member.startswith("_"))
            for name, kind in classes.items()
        },
        "comparison": dataclasses.asdict(comparison),
        "digest": repr(trainprint.digest(torch.arange(1000.0))),
    }


def use_everything():
    Path("train.py").write_text(SCRIPT)
    Path("conf/workload").mkdir(parents=True, exist_ok=True)
    Path("conf/workload/own.yaml").write_text(OWN_WORKLOAD)
    printed = {
        "workload": train("run", *WORKLOAD),
        "script": train("run", "name=script", "node=first", "--", sys.executable, "train.py"),
        "loop": command("check", record_own_loop()),
        "record": train("record", *WORKLOAD, "fault.step=2", "fault.bit=9"),
    }
    good, bad = printed["workload"]["run"], printed["record"]["run"]
    return printed | {
        "check": command("check", bad),
        "compare": command("compare", good, bad),
        "python": python_calls(good, bad),
        "fleet check": command("fleet", "check"),
        "fleet clear": command("fleet", "clear", "first", "--reason", "The fault was planted."),
        "show": command("show", bad),
        "runs": command("runs"),
        "baseline list": command("baseline", "list"),
        "baseline history": command("baseline", "history"),
        "settings": train("run", "--cfg", *WORKLOAD),
        "export": command("export", "--all", "--output", "archive.zip"),
        "import": command("import", "archive.zip"),
        "verify": command("verify"),
        "prune": command("prune", "--older-than", "30d"),
        "package": trainprint.__file__,
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(use_everything()))
