"""Three real ranks under torchrun."""

import re
import sys

import pytest

from tests.support import ROOT

TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=3",
    "--standalone",
    "--local-addr=127.0.0.1",
)
# torchrun would otherwise stop the other ranks before they can show how far they got.
PATIENT = "--monitor-interval=1"


@pytest.fixture
def guard(cli, capfd, monkeypatch, forked_audit):
    monkeypatch.chdir(ROOT)

    def run(wrapper, fault, *settings):
        job = (*TORCHRUN, PATIENT, "-m", "tests.scripts.guarded_ranks", wrapper, fault)
        verdict = cli("guard", *settings, "--", *job).json
        return verdict, sorted(re.findall(r"took (\d) steps", capfd.readouterr().err))

    return run


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_one_faulty_rank_is_named_and_all_stop_before_the_step(guard, wrapper):
    verdict, steps = guard(wrapper, "once", "guard.every=2", "guard.on_fault=stop")
    assert (verdict["verdict"], verdict["next"], verdict["exit_code"]) == ("corrupt", "drain", 1), verdict["reason"]
    assert (verdict["divergence"]["rank"], verdict["divergence"]["step"], verdict["last_clean_step"]) == (1, 4, 2)
    assert (verdict["operator"]["name"], verdict["operator"]["module"], steps) == ("aten.mm.default", "2", ["3"] * 3)


def test_by_default_the_job_goes_on_and_the_ranks_share_one_schedule(guard):
    verdict, steps = guard("fsdp", "stuck")
    assert (verdict["verdict"], verdict["divergence"]["rank"], verdict["operator"]["dtype"]) == (
        "corrupt",
        1,
        "bfloat16",
    )
    assert (verdict["divergence"]["step"], verdict["job_exit_code"], steps) == (3, 0, ["6"] * 3)


@pytest.mark.parametrize(
    ("fault", "word", "action"), [("memory", "corrupt", "drain"), ("code", "nondeterministic", "review")]
)
def test_the_odd_replica_is_named(guard, fault, word, action):
    verdict, _ = guard("ddp", fault, "guard.every=2")
    assert (verdict["verdict"], verdict["next"], verdict["last_clean_step"]) == (word, action, 2), verdict["reason"]
    assert "After step 4, the replicated weight '0.weight' differs on rank 1 from ranks 0 and 2" in verdict["reason"]
    assert verdict["coverage"]["replica_checks"] == 3


def test_a_rank_whose_guard_is_off_holds_up_no_other(guard):
    verdict, steps = guard("ddp", "error", "guard.every=2", "guard.on_fault=stop")
    assert (verdict["verdict"], verdict["job_exit_code"], steps) == ("inconclusive", 0, ["6"] * 3)
    assert not any("did not reach" in note for note in verdict["notes"])


def test_a_rank_whose_guard_never_starts_denies_the_node_its_pass(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    rank = 'if [ "$RANK" = 1 ]; then flag=-E; fi; exec "$0" $flag -m tests.scripts.guarded_ranks ddp none'
    verdict = cli("guard", "--", *TORCHRUN, "--no-python", "sh", "-c", rank, sys.executable).json
    assert (verdict["verdict"], verdict["job_exit_code"], verdict["run"]) == ("inconclusive", 0, None)
    assert "no training in 1 of the 3 ranks on this node (local rank 1)" in verdict["reason"]
