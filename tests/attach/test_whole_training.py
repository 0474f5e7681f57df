"""Training that the steps alone do not show must never pass unseen, and must not raise a false alarm."""

import sys
import textwrap

import pytest
import torch

import trainprint
from trainprint.store.store import Store
from trainprint.store.traces import read_steps

MODEL = """
import copy, os, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

def backward(scale=1.0):
    loss = model(torch.randn(4, 16)).square().mean() * scale
    loss.backward()
    return loss.item()
"""
WITH_OPTIMIZER = f"""{MODEL}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def step():
    backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def train(cli, script):
    def train(start, source, *words, verb="run"):
        return cli(verb, "orchestrator=none", *words, *script(start + textwrap.dedent(source))).json

    return train


def rows_of(cli, run_id):
    store = Store(cli.store)
    steps = read_steps(store, store.run(run_id).ranks[0].trace)
    return [(row["step"], row["kind"], row["tensor"]) for _, rows in steps for row in rows.to_pylist()]


@pytest.mark.parametrize("words", [[], ["steps=3"]])
def test_an_ema_copy_is_compared_although_it_is_gone_before_the_script_exits(train, monkeypatch, words):
    source = """
    def main():
        ema = copy.deepcopy(model)
        for _ in range(4):
            step()
            for average, weight in zip(ema.parameters(), model.parameters()):
                average.data.lerp_(weight.data, float(os.environ.get("EMA_RATE", 0.1)))
    main()
    """
    first = train(WITH_OPTIMIZER, source, *words)
    assert [first["verdict"], train(WITH_OPTIMIZER, source, *words)["verdict"]] == ["baselined", "match"]
    monkeypatch.setenv("EMA_RATE", "1")
    check = train(WITH_OPTIMIZER, source, *words)
    assert (check["verdict"], check["next"], check["fingerprint"]) == ("drift", "review", first["fingerprint"])
    assert check["divergence"]["tensor"] == "Sequential#2.0.weight" and "EMA copy" in check["reason"]


@pytest.mark.parametrize(
    ("change", "verdict"),
    [("add_(int.from_bytes(os.urandom(3)))", "nondeterministic"), ("fill_(torch.nan)", "nonfinite")],
)
def test_weights_that_change_after_the_last_step_are_seen(train, change, verdict):
    assert train(WITH_OPTIMIZER, f"step(); step(); model[0].weight.data.{change}")["verdict"] == verdict


def test_the_state_at_the_end_of_a_recorded_loop_is_compared(tmp_path):
    def record(offset):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        with trainprint.record(model, store=tmp_path) as recorder:
            recorder.step(model(torch.ones(2)).sum())
            model.bias.data += offset
        return recorder.run_id

    first = record(0)
    assert trainprint.compare(first, record(0), store=tmp_path).equal
    assert trainprint.compare(first, record(1), store=tmp_path).divergence.tensor == "bias"


def test_training_in_a_fork_is_no_pass_and_a_data_worker_is_no_training(train):
    forked = """
    import multiprocessing
    step()
    child = multiprocessing.get_context("fork").Process(target=step)
    child.start(); child.join()
    """
    check = train(WITH_OPTIMIZER, forked)
    assert (check["verdict"], "forked process" in check["reason"]) == ("inconclusive", True)
    in_worker = """
    step()
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: backward()))
    step()
    """
    assert train(WITH_OPTIMIZER, in_worker, verb="record")["status"] == "complete"


def test_a_loop_that_updates_its_weights_by_hand_has_steps_and_a_verdict(cli, train):
    source = """
    for _ in range(4):
        model.zero_grad()
        backward(0.5), backward(0.5)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.1)
        model.zero_grad()
    """
    first = train(MODEL, source)
    assert (first["verdict"], Store(cli.store).run(first["run"]).last_step) == ("baselined", 4)
    rows = rows_of(cli, first["run"])
    assert [step for step, *row in rows if row == ["gradient", "0.weight"]] == [1, 2, 3, 4]
    assert [step for step, *row in rows if row == ["weight", "0.weight"]] == [0, 1, 2, 3, 4]
    flipped = train(MODEL, source, "fault.step=1", "fault.kind=weight", "fault.bit=9", "fault.recurrence=persistent")
    assert (flipped["verdict"], flipped["divergence"]["step"]) == ("corrupt", 1)
    assert train(MODEL, source, "steps=2", verb="record")["last_step"] == 2


def test_bare_tensors_and_an_idle_optimizer_get_steps_too(cli, train):
    bare = """
    import torch
    weight = torch.randn(3, requires_grad=True)
    for _ in range(3):
        (weight * torch.randn(3)).sum().backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
    """
    rows = rows_of(cli, train("", bare, verb="record")["run"])
    assert [step for step, kind, _ in rows if kind == "weight"] == [0, 1, 2, 3]
    idle = train(WITH_OPTIMIZER, "for _ in range(3): backward(); model[0].bias.data += 1", verb="record")
    assert (idle["status"], idle["last_step"], "one step" in idle["notes"][0]) == ("complete", 1, True)


def test_a_backward_pass_before_the_optimizer_exists_adds_no_gradients(cli, train):
    source = "backward(); optimizer = torch.optim.SGD(model.parameters(), lr=0.1); backward(); optimizer.step()"
    rows = rows_of(cli, train(MODEL, source, verb="record")["run"])
    assert rows.count((1, "gradient", "0.weight")) == 1


def test_the_loss_of_a_step_is_the_sum_of_its_micro_batches_but_not_of_its_closure_calls(cli, train):
    source = """
    losses = [backward(0.25) for _ in range(4)]
    optimizer.step()
    optimizer.zero_grad()
    backward()
    optimizer.zero_grad()
    losses.append(backward())
    optimizer.step()
    open(__file__ + ".out", "w").write(repr([sum(losses[:4]), losses[4]]))
    """
    run = Store(cli.store).run(train(WITH_OPTIMIZER, source, verb="record")["run"])
    assert repr(run.losses) == cli.store.with_name("train.py.out").read_text()


@pytest.mark.parametrize(
    "evaluation", ["model.eval(); model(held_out); model.train()", "model(held_out)", "ema.eval(); ema(held_out)"]
)
def test_an_evaluation_at_another_step_is_no_difference_and_hides_none(train, monkeypatch, evaluation):
    source = f"""
    held_out, ema = torch.randn(5, 16), copy.deepcopy(model)
    for number in range(1, 5):
        step()
        if number == len(os.environ["WHEN"]):
            with torch.no_grad():
                {evaluation}
    """
    monkeypatch.setenv("WHEN", "x")
    first = train(WITH_OPTIMIZER, source)
    monkeypatch.setenv("WHEN", "xx")
    moved = train(WITH_OPTIMIZER, source)
    assert (moved["verdict"], moved["fingerprint"] != first["fingerprint"]) == ("match", True), moved["reason"]
    assert any("evaluation" in note for note in moved["notes"])
    assert train(WITH_OPTIMIZER, source, "fault.step=4", "fault.tensor=0.weight", "fault.bit=9")["verdict"] == "corrupt"


def test_a_script_that_ends_early_is_said_to(train):
    check = train(WITH_OPTIMIZER, "step(); step()", "steps=1000")
    assert check["notes"] == ["The training ended at step 2 of the 1,000 that were asked for."]


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("torch.backends.cudnn.benchmark = True", "cudnn.benchmark"),
        ("torch.use_deterministic_algorithms(True, warn_only=True)", "warn_only"),
        ("torch.use_deterministic_algorithms(False); torch.use_deterministic_algorithms(True)", "(False)"),
    ],
)
def test_runs_that_disagree_drain_no_node_unless_the_flags_held(train, tmp_path, line, flag):
    source = f"""
    step()
    {line}
    if os.path.exists(marker := __file__ + ".once"):
        os.remove(marker)
        model[0].weight.register_hook(lambda gradient: gradient * 1.001)
    step()
    """
    assert train(WITH_OPTIMIZER, source)["verdict"] == "baselined"
    (tmp_path / "train.py.once").touch()
    check = train(WITH_OPTIMIZER, source)
    assert (check["verdict"], check["next"], flag in check["reason"]) == ("nondeterministic", "review", True)


def test_a_module_that_is_built_inside_compiled_code_breaks_no_graph(train):
    source = """
    compiled = torch.compile(lambda batch: torch.nn.Softmax(-1)(model(batch)), backend="eager", fullgraph=True)
    compiled(torch.randn(4, 16)).sum().backward()
    optimizer.step()
    """
    assert train(WITH_OPTIMIZER, source, verb="record")["status"] == "complete"


RANKS = """
import os, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

dist.init_process_group("gloo")
rank, mistake = dist.get_rank(), os.environ["MISTAKE"]

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(100 + rank)
    for _ in range(2):
        model(torch.randn(4, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def build(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 4))

wrapper = torch.nn.parallel.DistributedDataParallel(build())
train(wrapper.module if mistake == "bypass" else wrapper)
replicated = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
train(fully_shard(build(rank if mistake == "unseeded" else 0), mesh=replicated))
train(fully_shard(build(), mesh=init_device_mesh("cpu", (2,))))
train(parallelize_module(build(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()}))
train(build(rank))
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("mistake", "step"), [("none", None), ("bypass", 1), ("unseeded", 3)])
def test_replicas_are_compared_and_shards_and_stages_are_not(cli, script, monkeypatch, mistake, step):
    monkeypatch.setenv("MISTAKE", mistake)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script(RANKS)[-1]]
    recorded = cli("record", "orchestrator=none", "--", *command)
    assert recorded.code == 0, recorded.err
    check = cli("check", "latest").json
    if step is None:
        assert check["verdict"] == "baselined"
    else:
        assert (check["verdict"], check["next"], check["divergence"]["step"]) == ("drift", "review", step)
        assert ("never reduced" in check["reason"]) == (mistake == "bypass")
