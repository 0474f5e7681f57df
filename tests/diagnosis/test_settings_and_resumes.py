"""State that is no tensor, resumed runs, and operators that are given other arguments."""

import sys

import pytest

from tests.support import Cli
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace

TRAINING = """
import os, sys, torch
from torch.nn import functional

folder, changes = sys.argv[1], os.environ["CHANGES"].split()
torch.manual_seed(0)
batches = torch.randn(7, 6, 6)
model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)
scaler = torch.amp.GradScaler("cpu", init_scale=float("inf") if "scale" in changes else 4.0)
parts, start = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0
if "resume" in changes:
    saved, start = torch.load(f"{folder}/saved.pt"), 3
    for name in parts.keys() - changes:
        parts[name].load_state_dict(saved[name])
    if "generator" not in changes:
        torch.set_rng_state(saved["generator"])
for step in range(start, 6):
    if step == 2 and "eval" in changes:
        model.eval()
    if "momentum" in changes:
        model[1].momentum = 0.2
    if step == 2 and "betas" in changes:
        optimizer.param_groups[0]["betas"] = (0.8, 0.999)
    hidden = model(batches[step - start if "position" in changes else step])
    hidden = functional.leaky_relu(hidden, 0.2 if "slope" in changes else 0.01)
    if "sine" in changes:
        hidden = hidden.sin()
    else:
        hidden = hidden.tanh()
    if "transposed" in changes:
        hidden = hidden.t()
    scaler.scale((hidden * torch.arange(6)).mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    schedule.step()
    if step == 2 and not changes:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"generator": torch.get_rng_state()}, f"{folder}/saved.pt")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return the command line, the unbroken run, and a function that records the script with some changes."""
    folder = tmp_path_factory.mktemp("settings")
    cli = Cli(folder / "store")

    def record(changes):
        path = folder / f"train {changes}.py"
        path.write_text(TRAINING.replace('os.environ["CHANGES"]', repr(changes)))
        result = cli("record", "orchestrator=none", "name=mine", "--", sys.executable, path, folder)
        assert result.code == 0, result.err
        return result.json["run"]

    return cli, record(""), record


def line_of(words):
    return next(number for number, line in enumerate(TRAINING.splitlines(), 1) if words in line)


@pytest.mark.parametrize(
    ("change", "step", "words"),
    [
        ("eval", 3, "trains in eval mode in the second run, and in train mode in the first"),
        ("betas", 3, "betas is [0.9, 0.999] in the first run, and [0.8, 0.999] in the second"),
        ("scale", 1, "the loss scale is 4 in the first run, and inf in the second"),
    ],
)
def test_a_setting_is_named_and_no_operator_is_blamed(project, change, step, words):
    cli, whole, record = project
    other = record(change)
    comparison = cli("compare", whole, other).json
    assert (comparison["origin"], comparison["divergence"]["step"]) == ("settings", step)
    explained = cli("explain", other, "--against", whole).json
    assert (explained["operator"], words in explained["reason"]) == (None, True), explained["reason"]


def test_a_whole_checkpoint_is_equal_from_its_step_but_is_no_match(project):
    cli, whole, record = project
    resumed = record("resume")
    for runs in ((whole, resumed), (resumed, whole)):
        comparison = cli("compare", *runs).json
        assert (comparison["equal"], comparison["resumed_from"]) == (True, 3), comparison["reason"]
    assert cli("baseline", "promote", whole).code == 0
    assert cli("check", resumed).code != 0


@pytest.mark.parametrize(
    ("lost", "step", "words"),
    [
        ("schedule", 5, "the learning rate's schedule"),
        ("optimizer", 4, "the optimizer's state, such as '0.weight.step'; the learning rate's schedule"),
        ("generator", 4, "the state of the random generators (torch)"),
        ("position", 4, "the position in the data"),
    ],
)
def test_what_a_checkpoint_lost_is_named(project, lost, step, words):
    cli, whole, record = project
    comparison = cli("compare", whole, record(f"resume {lost}")).json
    assert (comparison["resumed_from"], comparison["divergence"]["step"]) == (3, step)
    assert comparison["reason"].endswith(f"did not bring back: {words}.")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("resume slope", ["negative_slope is 0.2 here, and 0.01 in the other run", f":{line_of('leaky_relu')})"]),
        ("momentum", ["aten.native_batch_norm", "momentum is 0.2 here, and 0.1 in the other run"]),
        ("sine", ["different operators", "aten.sin", f":{line_of('.sin()')})", f":{line_of('.tanh()')})"]),
        ("transposed", ["only this one calls aten.t.default", f":{line_of('.t()')})"]),
    ],
)
def test_other_arguments_and_other_operators_are_no_fault(project, change, words):
    cli, whole, record = project
    explained = cli("explain", record(change), "--against", whole).json
    assert (explained["found"], explained["operator"]) == (True, None)
    assert all(each in explained["reason"] for each in words), explained["reason"]
    assert "memory" not in explained["reason"] and "equal inputs" not in explained["reason"]


def test_the_settings_travel_in_an_archive_and_survive_pruning(project, cli, tmp_path):
    there, whole, _ = project
    assert there("export", "--output", tmp_path / "runs.zip").code == 0
    assert cli("import", tmp_path / "runs.zip").code == 0
    assert cli("prune", "--older-than", "1d").code == cli("verify").code == 0
    store = Store(cli.store)
    rows = StoredTrace(store, store.run(whole)).step_settings(0).to_pylist()
    rates = [float(row["value"]) for row in rows if row["setting"] == "optimizer.0.0.lr"]
    assert rates == pytest.approx([0.001 * step for step in range(1, 7)])
