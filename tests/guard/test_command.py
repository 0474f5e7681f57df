"""`trainprint guard` and `trainprint.guard`, as a user runs them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trainprint
from benchmarks.faulty_operators import Once, planted
from tests.frameworks.test_frameworks import HERE, home, write_reviews_and_model  # noqa: F401
from tests.guard.trainings import Training
from tests.support import COMMAND, ROOT
from trainprint.core.errors import UsageError

SCRIPT = f"""
    import os, sys, time
    sys.path.insert(0, {str(ROOT)!r})
    from benchmarks.faulty_operators import Once, planted
    from tests.guard.trainings import Training

    training, fault = Training(), Once(3)
    with planted("addmm", fault):
        training.take(2)
        if "fault" in sys.argv:
            fault.arm()
        training.take(2)
    print("trained", hash(tuple(each.value for each in training.bits)), flush=True)
    while "wait" in sys.argv and not os.path.exists("go"):
        time.sleep(0.05)
    sys.exit(7 if "fail" in sys.argv else 0)
"""
pytestmark = pytest.mark.usefixtures("forked_audit")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_a_clean_job_matches_with_its_own_bits_and_output(cli, script, capfd):
    job = script(SCRIPT)
    bare = subprocess.run(job[1:], capture_output=True, text=True, check=True).stdout
    shown = cli.text("guard", *job)
    assert (shown.code, capfd.readouterr().out) == (0, bare) and "Replayed: 1 of 4 steps" in shown.out
    again = cli("check", "latest", "orchestrator=none").json
    assert (again["verdict"], cli("health").json["state"]) == ("match", "sound")
    for words in (("explain", "latest"), ("baseline", "promote", "latest", "--reason", "no")):
        assert "guarded job" in cli(*words).json["error"]


def test_a_fault_is_in_the_store_while_the_job_runs(cli, script):
    words = [
        *COMMAND,
        "guard",
        "--json",
        "--store",
        cli.store,
        "guard.every=1",
        "node=n1",
        *script(SCRIPT),
        "fault",
        "wait",
    ]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as guard:
        try:
            state = wait_for(lambda: (state := cli("health", "--node", "n1").json)["state"] == "drain" and state)
            assert guard.poll() is None and "aten.addmm.default" in Path(state["report"]).read_text()
            fleet = cli("fleet", "check", "orchestrator=none").json
            assert [(row["node"], row["verdict"], row["next"]) for row in fleet["nodes"]] == [
                ("n1", "corrupt", "drain")
            ]
        finally:
            Path("go").touch()
        verdict = json.load(guard.stdout)
    assert (guard.returncode, verdict["verdict"], verdict["run"], verdict["last_clean_step"]) == (
        1,
        "corrupt",
        state["run"],
        2,
    )
    assert verdict["operator"]["input_shapes"] == [[64], [64, 32], [32, 64]] and verdict["coverage"]["steps"] == 4
    assert Path(verdict["reproducer"]).with_name("inputs.pt").exists() and len(cli("runs").json) == 1


def test_a_guard_that_checked_nothing_is_inconclusive_and_stores_nothing(cli, script):
    for words, why in (
        (["guard.every=5", *script(SCRIPT)], "ended after 4 steps"),
        (["--", "true"], "no training step"),
    ):
        verdict = cli("guard", *words)
        assert (verdict.code, verdict.json["verdict"], verdict.json["run"]) == (3, "inconclusive", None)
        assert why in verdict.json["reason"]
    assert cli("runs").json == []


TORCHRUNS_RANK = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
MPICHS_RANK = {"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("outside", "inside", "word"),
    [
        ({}, MPICHS_RANK, "inconclusive"),
        (MPICHS_RANK, TORCHRUNS_RANK, "inconclusive"),
        (TORCHRUNS_RANK, {}, "match"),
        ({}, {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "match"),
    ],
    ids=["under the guard", "one on each side", "above the guard", "set by hand"],
)
def test_only_a_launcher_under_the_guard_owes_it_every_rank(cli, script, monkeypatch, outside, inside, word):
    for name, value in outside.items():
        monkeypatch.setenv(name, value)
    verdict = cli("guard", *script(f"\n    import os, torch; os.environ.update({inside}){SCRIPT}")).json
    assert verdict["verdict"] == word, verdict["reason"]


def test_a_process_in_which_the_guard_cannot_start_denies_the_job_its_pass(cli, script):
    broken = "import sys; sys.modules['trainprint.guarding.guard'] = None; import torch"
    job = ("sh", "-c", '"$0" "$1" && "$0" -c "$2"', *script(SCRIPT)[1:], broken)
    verdict = cli("guard", "--", *job).json
    assert (verdict["verdict"], verdict["job_exit_code"], verdict["coverage"]["steps"]) == ("inconclusive", 0, 4)
    assert "ModuleNotFoundError" in verdict["reason"]


def test_the_jobs_own_failure_is_passed_on(cli, script):
    verdict = cli("guard", *script(SCRIPT), "fail")
    assert (verdict.code, verdict.json["verdict"], verdict.json["job_exit_code"]) == (7, "match", 7)


def test_a_store_that_is_away_turns_the_guard_off_aloud(cli, script, capfd):
    cli.store.write_text("not a folder")
    verdict = cli("guard", *script(SCRIPT))
    assert (verdict.code, verdict.json["verdict"], verdict.json["job_exit_code"]) == (3, "inconclusive", 0)
    assert "the guard is off" in verdict.err and "trained" in capfd.readouterr().err
    training = Training()
    with trainprint.guard(training.model, training.optimizer, store=cli.store) as guard:
        training.take()
    assert guard.result["verdict"] == "inconclusive" and "the guard is off" in capfd.readouterr().err


def test_a_store_that_goes_away_does_not_lose_the_fault(cli, script):
    leaving = f"import shutil; shutil.rmtree({str(cli.store)!r}, True); open({str(cli.store)!r}, 'w')\n"
    verdict = cli("guard", *script(f"\n    {leaving}{SCRIPT}"), "fault").json
    assert (verdict["verdict"], verdict["job_exit_code"]) == ("corrupt", 0) and "is kept in" in verdict["notes"][-1]
    cli.store.unlink()
    assert cli("import", *Path().glob("trainprint-run-*.zip")).code == 0
    assert cli("check", "latest", "orchestrator=none").json["next"] == "drain"


@pytest.mark.real_start
def test_a_schedulers_signal_reaches_the_job(cli):
    job = 'trap "exit 5" USR1; touch ready; while :; do sleep 0.1; done'
    with subprocess.Popen([*COMMAND, "guard", "--store", cli.store, "--", "sh", "-c", job]) as guard:
        wait_for(Path("ready").exists)
        os.kill(guard.pid, signal.SIGUSR1)
    assert guard.returncode == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["guard.budget=1%"], "such as 0.01"),
        (["guard.budget=5"], "at most 1"),
        (["guard.budget=nan"], "above 0"),
        (["guard.every=0"], "from 1"),
        (["guard.every=2.5"], "whole number"),
        (["guard.on_fault=halt"], "'report' or 'stop'"),
        (["budget=0.1"], "Did you mean 'guard.budget'"),
        (["node=gpu[1-2]"], "not the name of one node"),
    ],
)
def test_a_mistake_is_refused_before_the_job_starts(cli, words, message):
    refused = cli("guard", *words, "--", "touch", "started")
    assert refused.code == 2 and message in refused.json["error"] and not Path("started").exists()


def test_an_unedited_trainer_script(cli):
    write_reviews_and_model()
    launcher = f"""
import runpy, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from benchmarks.faulty_operators import Once, planted
fault, steps = Once(0), []
torch.optim.optimizer.register_optimizer_step_post_hook(lambda *_: steps.append(1) or len(steps) == 3 and fault.arm())
with planted("addmm", fault):
    runpy.run_path({str(HERE / "with_trainer.py")!r}, run_name="__main__")
"""
    launcher = launcher.replace("torch.optim.optimizer.", "sys.modules['torch.optim.optimizer'].")
    verdict = cli("guard", "guard.every=2", "--", sys.executable, "-c", launcher, "output").json
    assert (verdict["verdict"], verdict["divergence"]["step"], verdict["last_clean_step"]) == ("corrupt", 4, 2)
    assert "layer.0.attention.self.query" in verdict["operator"]["module"] and verdict["job_exit_code"] == 0


def test_in_a_loop_of_ones_own(cli):
    training, faults = Training(), []
    settings = {"every": 1, "on_fault": faults.append, "store": cli.store, "name": "mine"}
    with planted("mm", fault := Once(9)), trainprint.guard(training.model, training.optimizer, **settings) as guard:
        for _ in range(2):
            training.take()
            fault.arm()
            training.take()
        wait_for(lambda: cli("health").json["state"] == "drain")
    assert [str(each)[:10] for each in faults] == ["At step 2,", "At step 4,"] and isinstance(faults[0], Exception)
    found = [guard.result[name] for name in ("verdict", "name", "faults", "last_clean_step")]
    assert found == ["corrupt", "mine", 2, 1] and len(cli("runs").json) == 1


def test_the_function_checks_its_arguments():
    for arguments in ({"budget": 0}, {"budget": "0.01"}, {"every": True}, {"on_fault": "raise"}, {"optimizer": 3}):
        with pytest.raises(UsageError):
            trainprint.guard(Training().model, **arguments)


@pytest.mark.real_start
def test_the_jobs_environment_needs_only_torch_and_numpy_and_the_job_may_be_killed(cli, script):
    job = """
        import os, signal, sys
        sys.modules.update(dict.fromkeys(["pyarrow", "pydantic", "psutil", "yaml", "rich", "llvmlite"]))
        import torch

        weight = torch.ones(4, requires_grad=True)
        for _ in range(3):
            weight.sin().sum().backward()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    verdict = cli("guard", *script(job))
    assert (verdict.json["verdict"], verdict.code, verdict.json["coverage"]["steps"]) == ("match", 137, 3)
