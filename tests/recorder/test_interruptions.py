"""What `trainprint.record` keeps when its process is signalled, killed or still running, or its store fails."""

import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch

import trainprint
from tests.forking.routing import TRAINING_VARIABLES
from trainprint.core.errors import StoreError
from trainprint.store.store import Store

LOOP = """
import os, signal, sys, torch, trainprint

how, stops = os.environ["HOW"], []

def handler(*arguments):
    print("handled", flush=True)
    stops.append(True)
    if how == "chained" and callable(before):
        before(*arguments)
    if how == "exits":
        sys.exit(7)
    if how == "vanishes":
        os._exit(7)

if how in ("stops", "exits", "vanishes"):
    signal.signal(signal.SIGTERM, handler)
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with trainprint.record(model, optimizer, store=sys.argv[1]) as recording:
    if how in ("later", "chained"):
        before = signal.signal(signal.SIGTERM, handler)
    for step in range(1, 6):
        optimizer.zero_grad()
        loss = model(torch.ones(2, 16)).square().mean()
        loss.backward()
        optimizer.step()
        if step == 2 and how != "healthy":
            model.weight.data.view(torch.int32)[3, 4] ^= 1 << 9
        recording.step(loss)
        if step == 3 and how == "waits":
            input()
        elif step == 3 and how == "forks":
            if (worker := os.fork()) == 0:
                os.kill(os.getpid(), signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM
        elif step == 3 and how != "healthy":
            os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGTERM)
        if stops:
            break
"""


@pytest.fixture
def loop(cli, script, tmp_path, monkeypatch):
    """Start the loop. It signals itself, so the signal is real also where its process is forked from a server."""
    (tmp_path / "scratch").mkdir()
    for name, value in (TRAINING_VARIABLES | {"TMPDIR": str(tmp_path / "scratch")}).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, script(LOOP)[-1], cli.store]

    def start(how):
        monkeypatch.setenv("HOW", how)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, text=True, cwd=tmp_path, **pipes)

    return start


@pytest.mark.parametrize(
    ("how", "code"),
    [
        *(("unhandled", -signal.SIGTERM), ("killed", -signal.SIGKILL)),
        *(("stops", 0), ("later", 0), ("chained", 0), ("exits", 7), ("vanishes", 7)),
    ],
)
def test_a_signal_leaves_one_incomplete_run_and_does_what_it_would_have_done(cli, loop, tmp_path, how, code):
    process = loop(how)
    # This also waits for the publisher, which shares the standard error.
    assert (*process.communicate(), process.returncode) == ("" if code < 0 else "handled\n", "", code)
    (run,) = cli("runs").json
    assert (run["status"], run["last_step"], Store(cli.store).ids("runs")) == ("incomplete", 3, [run["run"]])
    assert cli("check", "latest").json["verdict"] == "inconclusive" and cli("baseline", "list").json == []
    assert not [*tmp_path.glob("scratch/trainprint-*"), *cli.store.glob("running/*")]


def test_a_bit_that_flipped_before_sigterm_is_found(cli, loop):
    loop("healthy").communicate()
    assert cli("check", "latest").json["verdict"] == "baselined"
    loop("unhandled").communicate()
    check = cli("check", "latest").json
    assert (check["verdict"], check["divergence"]["step"], check["divergence"]["bit"]) == ("corrupt", 2, 9)


def test_a_worker_that_is_terminated_does_not_end_the_run(cli, loop):
    process = loop("forks")
    process.communicate()
    assert (process.returncode, [run["status"] for run in cli("runs").json]) == (0, ["complete"])


def test_a_run_is_readable_while_it_runs_and_ends_as_one_run(cli, loop):
    loop("healthy").communicate()
    healthy = cli("check", "latest").json["run"]
    with loop("waits") as process:
        while (running := cli("runs").json[-1])["last_step"] != 3:
            assert process.poll() is None
            time.sleep(0.2)
        assert running["status"] == "incomplete" and "incomplete, running" in cli.text("runs").out
        assert len(cli("show", "loop@latest").json["losses"]) == 3
        assert cli("compare", healthy, running["run"]).json["divergence"]["step"] == 2
        assert cli("check", running["run"]).json["verdict"] == "corrupt"
        assert cli("prune", "--older-than", "1s").code == cli("verify").code == 0
        assert cli("baseline", "promote", "latest").code == cli("export", "latest", "-o", cli.store / "x").code == 2
        process.communicate("\n")
    assert [(run["run"], run["status"], run["last_step"]) for run in cli("runs").json] == [
        (run_id, "complete", 5) for run_id in (healthy, running["run"])
    ]
    assert not list(cli.store.glob("running/*")) and len(list(cli.store.glob("traces/*"))) == 4


@contextmanager
def one_step(store):
    model = torch.nn.Linear(2, 2)
    with trainprint.record(model, store=store) as recording:
        recording.step(model(torch.ones(2)).sum())
        yield recording


def test_ctrl_c_that_the_loop_catches_is_still_incomplete_and_the_handlers_come_back(cli):
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.getsignal(signal.SIGTERM)
    with one_step(cli.store) as outer, one_step(cli.store) as inner, pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before[0]) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is before[1]
    assert {Store(cli.store).run(each.run_id).error for each in (outer, inner)} == {
        "the loop was interrupted by SIGINT"
    }


def test_a_run_that_the_store_cannot_take_is_kept_for_import(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="The run is kept in") as failure, one_step(cli.store) as recording:
        (cli.store / "rng").symlink_to(tmp_path / "away" / "rng")
    (cli.store / "rng").unlink()
    archive = re.search(r"trainprint import (\S+)", str(failure.value))[1]
    assert cli("import", archive).json["runs"] == [recording.run_id]
    assert cli("check", "latest").json["verdict"] == "baselined"
