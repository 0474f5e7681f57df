"""What the command keeps, and what it takes with it, when it is signalled or killed, or its store fails."""

import os
import re
import signal
import subprocess
import time

import psutil
import pytest

from tests.support import COMMAND, is_alive

SCRIPT = """
import os, pathlib, signal, subprocess, sys, time, torch

def handler(*_):
    with open("handled", "a") as file:
        file.write("once")
    sys.exit(0)

signal.signal(signal.SIGTERM, handler)
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 6):
    optimizer.zero_grad()
    model(torch.ones(2, 16)).square().mean().backward()
    optimizer.step()
    if step == 3 and os.path.exists("stall"):
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        os.symlink(f"{os.getpid()} {helper.pid}", "stalled")
        time.sleep(600)
if os.path.exists("unmount"):
    os.symlink("/no/such/disk", "store/logs")
"""


@pytest.fixture
def stalled(cli, script, tmp_path):
    """Start a command, and return it with its script's processes once that has taken three steps."""
    (tmp_path / "scratch").mkdir()

    def start(*words):
        (tmp_path / "stall").touch()
        process = subprocess.Popen(
            [*COMMAND, *words, "orchestrator=none", "--store", cli.store, *script(SCRIPT)],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path / "scratch")},
            stderr=subprocess.PIPE,
            text=True,
        )
        while not (tmp_path / "stalled").is_symlink():
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        return process, list(map(int, os.readlink(tmp_path / "stalled").split()))

    return start


def test_sigterm_stores_the_steps_so_far_and_a_flip_in_them_is_found(cli, script, stalled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("record", "orchestrator=none", *script(SCRIPT))
    assert cli("check", "latest").json["verdict"] == "baselined"
    process, _ = stalled("run", "fault.step=2", "fault.bit=9", "fault.kind=weight", "fault.tensor=weight")
    process.terminate()
    said = process.communicate()[1]
    run = cli("show", "latest").json
    assert (process.returncode, run["status"], run["last_step"]) == (128 + signal.SIGTERM, "incomplete", 3)
    assert run["run"] in said and (tmp_path / "handled").read_text() == "once"
    check = cli("check", "latest").json
    assert (check["verdict"], check["divergence"]["step"]) == ("corrupt", 2)


@pytest.mark.real_start
def test_a_killed_command_takes_its_script_and_its_folder_with_it(stalled, tmp_path):
    process, of_script = stalled("record")
    started = {*of_script, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))}
    process.kill()
    process.communicate()
    deadline = time.monotonic() + 120
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_alive, started)) and not list(tmp_path.glob("scratch/trainprint-*"))


def test_a_run_that_the_store_cannot_take_is_kept_for_import(cli, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unmount").touch()
    result = cli("run", "orchestrator=none", *script(SCRIPT + "print('a line for the log')"))
    assert result.code == 3 and "the store" in result.json["error"] and cli("runs").json == []
    (cli.store / "logs").unlink()
    assert cli("import", re.search(r"trainprint import (\S+)", result.json["error"])[1]).code == 0
    assert cli("check", "latest").json["verdict"] == "baselined"


FLIPPED = ("orchestrator=none", "fault.step=2", "fault.bit=9", "fault.kind=weight", "fault.tensor=weight")
IN_THE_RERUN = """
with open("executions", "a") as file:
    if file.tell() == 3:
        {}
    file.write("x")
"""


def test_prune_leaves_a_run_alone_while_its_rerun_trains(cli, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prune = [*COMMAND, "prune", "--older-than", "0.001s", "--store", "store"]
    command = script(SCRIPT + IN_THE_RERUN.format(f"subprocess.run({prune}, check=True)"))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    result = cli("run", *FLIPPED, *command)
    assert (result.json["verdict"], result.json["recurrence"]) == ("corrupt", "transient")
    assert "Deleted 1 run" in result.err and cli("verify").code == 0 and not list(cli.store.glob("claims/*"))


def test_wrong_bits_are_told_although_the_store_fails_during_the_rerun(cli, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = script(SCRIPT + IN_THE_RERUN.format("print('a log'); os.symlink('/no/such/disk', 'store/logs')"))
    assert cli("run", "orchestrator=none", *command).json["verdict"] == "baselined"
    result = cli("run", *FLIPPED, *command)
    assert (result.code, result.json["verdict"], result.json["rerun"]) == (1, "corrupt", None)
    assert "trainprint import" in result.json["notes"][-1]
