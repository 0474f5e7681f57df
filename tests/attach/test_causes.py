"""A verdict on a script names what the script read that could explain a difference."""

import sqlite3
import sys
from contextlib import closing

import pytest

from tests.support import Cli
from trainprint.store.store import Store

TRAINING = """
import json, os, pathlib, sqlite3, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(24, 24)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scale = 1
{setup}
for _ in range(3):
    (model(torch.randn(16, 24)).square().mean() * scale).backward()
    optimizer.step()
    optimizer.zero_grad()
{ending}
"""
SETTINGS = """
saved = pathlib.Path("saved.json")
saved.write_text(saved.read_text())
(label,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: open("labels.txt").read())
(stored,) = sqlite3.connect("settings.db").execute("select value from settings").fetchone()
scale = float(os.environ.get("SCALE", 1)) * float(saved.read_text()) * float(label) * stored
scale *= float(open("plain.txt").read())
try:
    from fastloss import scale
except ImportError:
    pass
"""
RESUME = """
checkpoint = pathlib.Path(sys.argv[1], "last.pt")
if checkpoint.exists():
    model.load_state_dict(torch.load(checkpoint))
"""
SAVE = "torch.save(model.state_dict(), checkpoint)"
FLIP = ("fault.step=2", "fault.kind=gradient", "fault.tensor=weight", "fault.bit=20")


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def set_database(value):
    with closing(sqlite3.connect("settings.db")) as database, database:
        database.execute("drop table if exists settings")
        database.execute("create table settings as select ? as value", (value,))


@pytest.fixture
def run_with_settings(cli, script, tmp_path):
    """Make a baseline of a script that takes a setting from each of many places."""
    for name in ("saved.json", "labels.txt", "plain.txt"):
        (tmp_path / name).write_text("1")
    set_database(1)
    command = script(TRAINING.format(setup=SETTINGS, ending=""))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    return lambda *words: cli("run", "orchestrator=none", *words, *command).json


def test_a_drift_names_the_variable_and_no_value_is_stored(cli, run_with_settings, monkeypatch):
    monkeypatch.setenv("SCALE", "2.718281")
    verdict = run_with_settings()
    assert (verdict["verdict"], verdict["next"], verdict["changes"]) == ("drift", "review", {})
    assert "set for only one of the runs: SCALE." in verdict["reason"]
    assert "2.718281" not in cli("show", verdict["run"]).out + str(Store(cli.store).run(verdict["run"]))

    assert cli("baseline", "promote", verdict["run"]).code == 0
    monkeypatch.setenv("SCALE", "3")
    verdict = run_with_settings()
    assert (verdict["verdict"], verdict["next"]) == ("drift", "review")
    assert "whose values may have changed: SCALE." in verdict["reason"]


def test_a_drift_names_the_files_that_changed_and_no_other(run_with_settings, tmp_path):
    for name in ("saved.json", "labels.txt", "settings.db", "plain.txt"):
        original = (tmp_path / name).read_bytes()
        if name == "settings.db":
            set_database(2)
        else:
            (tmp_path / name).write_text("2")
        verdict = run_with_settings()
        assert (verdict["verdict"], verdict["next"]) == ("drift", "review"), name
        assert f"Files that changed: {name}." in verdict["reason"]
        (tmp_path / name).write_bytes(original)
    assert run_with_settings(*FLIP)["verdict"] == "corrupt"


def test_an_optional_module_that_appears_or_disappears_is_drift(cli, run_with_settings, tmp_path):
    (tmp_path / "fastloss.py").write_text("scale = 2")
    appeared = run_with_settings()
    assert (appeared["verdict"], list(appeared["changes"])) == ("drift", ["module:fastloss"])
    assert "module:fastloss" in appeared["reason"]

    other = Cli(tmp_path / "other-store")
    command = ("run", "orchestrator=none", "--", sys.executable, tmp_path / "train.py")
    assert other(*command).json["verdict"] == "baselined"
    (tmp_path / "fastloss.py").unlink()
    disappeared = other(*command).json
    assert (disappeared["verdict"], list(disappeared["changes"])) == ("drift", ["module:fastloss"])


def test_a_flip_that_crashes_the_script_before_its_late_imports_is_still_corrupt(cli, script, tmp_path):
    (tmp_path / "report.py").write_text("open('template.txt').read()")
    (tmp_path / "template.txt").write_text("")
    command = script(TRAINING.format(setup="", ending="assert model.weight.abs().max() < 10\nimport report"))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    flip = ("fault.step=3", "fault.kind=weight", "fault.tensor=weight", "fault.bit=30")
    verdict = cli("run", "orchestrator=none", *flip, *command).json
    assert Store(cli.store).run(verdict["run"]).status == "crashed"
    assert (verdict["verdict"], verdict["changes"]) == ("corrupt", {})


@pytest.mark.parametrize(
    ("words", "setup", "verdict"),
    [
        (("run", "orchestrator=none"), RESUME, "nondeterministic"),
        (("run", "orchestrator=none"), f"{RESUME}    sys.exit()", "inconclusive"),
        (("audit", "--runs", "2"), RESUME, None),
    ],
    ids=["run", "nothing left to train", "audit"],
)
def test_a_rerun_that_reads_what_the_first_run_wrote_is_told_so(cli, script, forked_audit, words, setup, verdict):
    command = script(TRAINING.format(setup=setup, ending=SAVE))
    resumed = cli(*words, *command, ".")
    assert (resumed.code != 0, resumed.json.get("verdict")) == (True, verdict)
    assert "read last.pt, which the first run wrote" in resumed.json["reason"]
    assert "{run_dir}" in resumed.json["reason"]
    assert cli(*words, *command, "{run_dir}").code == 0


def test_a_config_that_is_saved_back_is_not_blamed_for_runs_that_disagree(cli, script, tmp_path):
    (tmp_path / "saved.json").write_text("1")
    setup = "saved = pathlib.Path('saved.json')\nsaved.write_text(saved.read_text())\nscale = os.getpid()"
    verdict = cli("run", "orchestrator=none", *script(TRAINING.format(setup=setup, ending=""))).json
    assert verdict["verdict"] == "nondeterministic"
    assert "saved.json" not in verdict["reason"]


def test_a_scripts_own_cache_that_the_baseline_wrote_is_not_a_changed_file(cli, script, monkeypatch):
    setup = """
if os.path.exists("cache.pt"):
    scale = torch.load("cache.pt")
else:
    torch.save(scale, "cache.pt")
scale *= float(os.environ.get("SCALE", 1))
"""
    command = script(TRAINING.format(setup=setup, ending=""))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    monkeypatch.setenv("SCALE", "2")
    verdict = cli("run", "orchestrator=none", *command).json
    assert (verdict["verdict"], verdict["changes"], "cache.pt" in verdict["reason"]) == ("drift", {}, False)


def test_a_variable_that_only_a_data_worker_reads_is_named(cli, script, monkeypatch):
    setup = "(scale,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: len(os.getenv('A', 'a')))"
    command = script(TRAINING.format(setup=setup, ending=""))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    monkeypatch.setenv("A", "abc")
    assert "set for only one of the runs: A." in cli("run", "orchestrator=none", *command).json["reason"]


def test_state_that_a_script_carries_from_run_to_run_drains_nobody(cli, script, tmp_path):
    (tmp_path / "attempts.txt").write_text("")
    setup = """
attempts = pathlib.Path("attempts.txt")
attempts.write_text(attempts.read_text() + "x")
scale = 3 if attempts.read_text() == "xxx" else 1
"""
    command = script(TRAINING.format(setup=setup, ending=""))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    verdict = cli("run", "orchestrator=none", *command).json
    assert (verdict["verdict"], verdict["next"]) == ("nondeterministic", "review")
    assert "read attempts.txt, which the first run wrote" in verdict["reason"]
    assert cli("run", "orchestrator=none", *FLIP, *command).json["verdict"] == "corrupt"


def test_a_rerun_that_resumes_through_c_code_is_pointed_to_run_dir(cli, script):
    setup = """
from safetensors.torch import load_file, save_file
if os.path.exists("last.safetensors"):
    model.load_state_dict(load_file("last.safetensors"))
"""
    command = script(TRAINING.format(setup=setup, ending="save_file(model.state_dict(), 'last.safetensors')"))
    verdict = cli("run", "orchestrator=none", *command).json
    assert (verdict["verdict"], "{run_dir}" in verdict["reason"]) == ("nondeterministic", True)
