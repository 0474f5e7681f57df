"""Ranks started by the real launchers."""

import signal
import subprocess
import tempfile
import time
from functools import partial

import pytest

from tests.launch.jobs import TROUBLED, processes_of_jobs_in, recorded
from tests.support import COMMAND, SMALL, program
from trainprint.store.store import Store


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where the jobs' folders go. Nothing may be left of them, and no process."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not processes_of_jobs_in(folder)
    assert not list(folder.glob("*trainprint-*"))


def test_ddp_mpi_and_slurm_share_a_baseline_and_a_fingerprint(cli, scratch):
    program("mpirun")
    first = cli("run", *SMALL, "engine.ranks=2").json
    assert first["verdict"] == "baselined"
    for engine in (["engine=mpi"], ["engine=slurm", "engine.executor=local", f"engine.folder={scratch}"]):
        result = cli("run", *SMALL, *engine)
        assert (result.json["verdict"], result.json["fingerprint"]) == ("match", first["fingerprint"]), result.err
    assert "is running" in result.err
    assert {name.rpartition("/")[2] for name in Store(cli.store).logs(first["run"])} >= {"rank-0.log", "rank-1.log"}
    assert cli("run", *SMALL, "engine=mpi", f"engine.hostfile={scratch}/none").code == 2


@pytest.mark.real_start
def test_a_killed_rank_is_named_and_all_listened_on_loopback(cli, scratch, monkeypatch):
    monkeypatch.setenv("TROUBLE", "SIGKILL")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    result = cli("run", *TROUBLED, "engine=ddp", "node=gpu-07")
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert "rank 1 on gpu-07 was killed by signal 9" in result.json["reason"]
    assert "rank-1.log" in result.err and "rank-0.log" not in result.err
    assert "addresses: ['127.0.0.1']" in result.err


def test_a_frozen_rank_is_named_under_mpi(cli, scratch, monkeypatch):
    program("mpirun")
    monkeypatch.setenv("TROUBLE", "SIGSTOP")
    result = cli("run", *TROUBLED, "engine=mpi", "timeout=4", "node=n")
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert "rank 1 on n hung" in result.json["reason"] and "rank 0" not in result.json["reason"]


@pytest.mark.real_start
def test_ctrl_c_cancels_a_slurm_job(tmp_path, scratch):
    engine = ["engine=slurm", "engine.executor=local", f"engine.folder={scratch}"]
    command = [*COMMAND, "record", *TROUBLED, *engine, "steps=1000000", "--store", str(tmp_path / "store")]
    # A shell starts a background job with SIGINT ignored, and the command would inherit that from pytest.
    hear_sigint = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=hear_sigint) as process:
        while len(list(scratch.glob("*/rank-*.log"))) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_single_never_joins(cli, monkeypatch):
    alone = recorded(cli, *TROUBLED)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "x"}.items():
        monkeypatch.setenv(name, value)
    in_allocation = recorded(cli, *TROUBLED)
    assert (in_allocation.ranks, in_allocation.workload) == (alone.ranks, alone.workload)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("engine.ranks=3", "batch_size=8 does not divide by engine.ranks=3"),
        ("engine=ps engine.workers=3", "does not divide by engine.workers=3"),
        ("engine=single engine.ranks=2", "use engine=ddp"),
        ("engine=ddp engine.ranks=0", "engine.ranks=0"),
        ("engine=ddp +engine.servers=2", "no setting of engine=ddp"),
        ("engine=ddp engine.nodes=2", "engine.rendezvous"),
        ("engine=ddp engine.nodes=2 engine.rendezvous=localhost", "HOST:PORT"),
        ("engine=ddp device=cuda:0", "all ranks on one card"),
        ("engine=ddp fault.step=1 fault.rank=2", "no rank 2"),
        ("engine=ps action=infer", "only trains"),
        ("engine=ps precision=fp16", "bf16"),
        ("engine=ps engine.sync_every=3", "half_async and geo"),
        ("engine=ps engine.strategy=gossip", "half_async"),
        ("engine=mpi", "needs mpirun"),
        ("engine=slurm", "needs sbatch"),
        ("engine=slurm engine.folder=/nowhere", "all nodes share"),
        ("engine=slurm engine.executor=local engine.nodes=2", "this host alone"),
        ("workload=dist-inference action=train", "nothing to train"),
    ],
)
def test_what_cannot_work_exits_2_before_launch(cli, scratch, monkeypatch, words, message):
    def start_only_the_watcher(command, start=subprocess.Popen, **options):
        assert "trainprint-watcher" in command
        return start(command, **options)

    monkeypatch.setenv("PATH", str(scratch))
    monkeypatch.chdir(scratch)
    monkeypatch.setattr(subprocess, "Popen", start_only_the_watcher)
    result = cli("record", "orchestrator=none", "batch_size=8", *words.split())
    assert result.code == 2
    assert message in result.err
