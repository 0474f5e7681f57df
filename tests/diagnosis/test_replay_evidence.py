"""A replay is evidence for `corrupt` only if an operator is given the same on both sides, and its output differs."""

import json
import socket
import sys

import pytest

from tests.support import Cli
from trainprint.store.operators import add_traced_step, read_traced_step
from trainprint.store.store import Store

TRAINING = """
import os, torch

# That a file exists is a setting that trainprint does not see.
if os.path.exists("broken"):
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("tanh", lambda values: values.sinh() / values.cosh() * 1.001, "CPU")
torch.manual_seed(0)
model = torch.nn.Linear(300, 300)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
hidden = model(torch.randn(40, 300)).tanh().clamp(-0.5 if os.path.exists("clamped") else None, 0.9)
if os.path.exists("transposed"):
    hidden = hidden.t().contiguous().t()
hidden.sum(0).square().sum().backward()
optimizer.step()
"""


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replays")
    (folder / "train.py").write_text(TRAINING)
    cli, command = Cli(folder / "store"), ("orchestrator=none", "--", sys.executable, folder / "train.py")
    run = cli("record", *command).json["run"]
    assert cli("baseline", "promote", run).code == cli("explain", run, "--save-step", "1").code == 0
    return cli, command


@pytest.fixture
def explained(good, tmp_path, monkeypatch):
    def explain(switch):
        monkeypatch.chdir(tmp_path)
        (tmp_path / switch).touch()
        cli = good[0].copy_to(tmp_path / "copy")
        verdict = cli("run", *good[1]).json
        assert verdict["verdict"] == "drift", verdict["reason"]
        return cli, verdict["run"], cli("explain", verdict["run"]).json

    return explain


def test_an_operator_that_computes_wrongly_drains_the_node(explained):
    cli, run, explanation = explained("broken")
    assert (explanation["operator"]["name"], "trainprint check" in explanation["notes"][0]) == (
        "aten.tanh.default",
        True,
    )
    elsewhere = cli.copy_to("elsewhere")
    verdict = cli("check", run).json
    assert (verdict["verdict"], verdict["next"], "aten.tanh" in verdict["reason"]) == ("corrupt", "drain", True)

    # The same wrong bits from a replay on another machine are no evidence against this one.
    store = Store(elsewhere.store)
    rows = json.dumps(read_traced_step(store, run, 1)[0]).replace(
        f'"host": "{socket.gethostname()}"', '"host": "other"'
    )
    store.files.delete(f"operators/{run}/step-1.parquet")
    add_traced_step(store, run, 1, {0: json.loads(rows)})
    assert elsewhere("check", run).json["verdict"] == "drift"


@pytest.mark.parametrize(("switch", "words"), [("clamped", "min is -0.5 here, and None"), ("transposed", "strides")])
def test_another_argument_or_layout_is_no_evidence(explained, switch, words):
    cli, run, explanation = explained(switch)
    assert words in " ".join([explanation["reason"], *explanation["notes"]])
    assert cli("explain", run, "--save-step", "1").code == 0
    assert cli("check", run).json["verdict"] == "drift"
