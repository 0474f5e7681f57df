import json
import time
from dataclasses import replace

import pytest

from tests.store.making import add_run, flip
from trainprint.store.records import new_id
from trainprint.store.store import Store

RUN = ("--model", "lstm", "--enable_determinism", "--deterministic_seed", "0", "orchestrator=none", "check_frequency=3")
PREFIX = "model-benchmarks:example:determinism/pytorch-lstm/"


def test_the_determinism_workflow_in_four_commands(cli, tmp_path):
    def diagnose():
        return cli(
            "result", "diagnosis", "-r", "determinism", "-b", tmp_path / "baseline.json", "--output-dir", tmp_path
        )

    assert cli("run", *RUN).json["verdict"] == "baselined"
    assert cli("result", "generate-baseline", "-sr", "determinism", "--output-dir", tmp_path).json["warnings"] == []
    assert cli("run", *RUN).json["verdict"] == "match"
    assert (diagnose().code, diagnose().json["warnings"]) == (0, [])

    assert cli("export", "--format", "superbench", "--output", tmp_path / "out").code == 0
    line = json.loads((tmp_path / "out" / "results-summary.jsonl").read_text())
    run = Store(cli.store).find_run("latest")
    assert list(line)[-1] == "node"
    assert line[f"{PREFIX}deterministic_loss_rank0"] == (run.losses[2] + run.losses[5]) / 2
    assert line[f"{PREFIX}deterministic_act_mean_rank0"] != 0
    named = ["step", "check_count", "config_num_steps", "config_deterministic_seed", "config_hidden_size"]
    assert [line[f"{PREFIX}deterministic_{name}_rank0"] for name in named] == [4.5, 2, 7, 0, 64]
    parts = [float(line[f"{PREFIX}deterministic_fingerprint_{part}_rank0"]) for part in range(3)]
    assert "".join(f"{int(part):012x}" for part in parts) == run.fingerprint[:36]
    full = json.loads((tmp_path / "out" / "results-full.json").read_text())
    assert (full["name"], len(full["raw_data"]["fp32_train_step_time"][0])) == ("pytorch-lstm", 7)

    # The lowest bit of the optimizer's state at the last step, which neither of SuperBench's figures can see.
    cli("record", *RUN, "fault.step=8", "fault.kind=optimizer")
    rejected = diagnose()
    assert (rejected.code, rejected.json["nodes"][0]["categories"]) == (1, ["SDC-Fingerprint"])


@pytest.fixture
def store(cli):
    return Store(cli.store)


def exported(cli, folder):
    assert cli("export", "--format", "superbench", "-o", folder).code == 0
    line = json.loads((folder / "results-summary.jsonl").read_text())
    return {name.rpartition("/")[2]: value for name, value in line.items()}


def add(store, like, **changes):
    time.sleep(0.002)
    store.add_run(replace(like, run=new_id(), **changes))


def test_a_clean_rerun_hides_nothing_and_devices_are_numbered(cli, store, tmp_path):
    good, bad = add_run(store, days_old=2, rerun_of="x"), add_run(store, bits=1, days_old=1, rerun_of="x")
    add(store, good, device={"name": "cuda:10"}, rerun_of=None)
    add(store, bad, device={"name": "cuda:2"}, rerun_of=None)
    add(store, good, device={"name": "cuda:2"})
    metrics = exported(cli, tmp_path)
    assert [metrics[f"deterministic_fingerprint_0_rank0:{rank}"] for rank in (0, 1)] == [
        int(run.fingerprint[:12], 16) for run in (bad, good)
    ]


@pytest.mark.parametrize(
    ("changes", "code"), [({"status": "unavailable"}, 4), ({"status": "timed_out"}, 124), ({"nonfinite": True}, 3)]
)
def test_a_failure_is_not_hidden_by_an_older_run(cli, store, tmp_path, changes, code):
    good = replace(add_run(store, days_old=1, device={"name": "cuda:0"}), device={})
    add(store, good, **changes)
    assert exported(cli, tmp_path)["return_code"] == code


def test_a_damaged_run_gives_no_results(cli, store, tmp_path):
    flip(cli.store / "runs" / f"{add_run(store).run}.parquet")
    assert cli("export", "--format", "superbench", "-o", tmp_path).code == 3
