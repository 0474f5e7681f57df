"""The main job through the command line, with real child processes: each row of the verdict table."""

import csv
from dataclasses import replace

import pytest
import torch

from tests.support import ROOT, SMALL, Cli
from trainprint.store.records import new_id
from trainprint.store.store import Store

QUIRKY = ("orchestrator=none", "workload=quirky", "--config-dir", ROOT / "tests" / "flows" / "conf")
FLIP = ("fault.step=3", "fault.tensor=blocks.0.expand.weight", "fault.index=[12,5]", "fault.bit=22")
needs_two_platforms = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="there is one instruction set here"
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("first") / "store")
    return cli, cli("run", *SMALL, "node=first")


@pytest.fixture
def baselined(first, tmp_path):
    return first[0].copy_to(tmp_path / "baselined")


@pytest.fixture(scope="module")
def first_quirky(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("quirky") / "store")
    assert cli("check", cli("record", *QUIRKY).json["run"]).json["verdict"] == "baselined"
    return cli


@pytest.fixture
def quirky(first_quirky, tmp_path):
    return first_quirky.copy_to(tmp_path / "quirky")


def outcome(result):
    return result.code, result.json["verdict"], result.json["recurrence"], result.json["next"]


def test_the_first_run_is_repeated_and_baselined(first):
    cli, result = first
    assert outcome(result) == (0, "baselined", None, "none")
    assert "Nothing was compared" in result.json["reason"]
    assert result.err == ""
    assert [run["run"] for run in cli("runs").json] == [result.json["run"], result.json["rerun"]]
    metrics = result.json["metrics"]
    assert {"train_loss", "train_accuracy", "eval_loss", "eval_accuracy", "step_time_p99_9_ms"} < set(metrics)
    assert metrics["throughput"] == pytest.approx(8000 / metrics["step_time_mean_ms"])
    assert metrics["fingerprint_time_mean_ms"] > 0 and metrics["peak_host_memory_bytes"] > 10**8
    assert cli("check", "latest").json["reason"] == "This run is the baseline, so nothing was compared."


def test_a_second_node_matches_confirms_and_adds_little(first, baselined):
    def size():
        return sum(path.stat().st_size for path in baselined.store.rglob("*") if path.is_file())

    before = size()
    result = baselined("run", *SMALL, "node=second")
    assert outcome(result) == (0, "match", None, "none")
    assert (result.json["baseline"], result.json["rerun"]) == (first[1].json["run"], None)
    assert len(result.json["expectations"]) > 5 and all(each["success"] for each in result.json["expectations"])
    assert [each["provisional"] for each in baselined("baseline", "list").json] == [False]
    assert size() - before < 50_000
    assert baselined("compare", first[1].json["run"], "latest").code == 0


@pytest.mark.parametrize("recurrence", ["transient", "persistent", "intermittent"])
def test_a_planted_flip_is_corrupt_and_located(baselined, recurrence):
    result = baselined("run", *SMALL, *FLIP, "node=first", f"fault.recurrence={recurrence}")
    assert outcome(result) == (1, "corrupt", recurrence, "drain")
    found = result.json["divergence"]
    assert [found[name] for name in ("step", "rank", "kind", "tensor", "index", "bit")] == [
        *(3, 0, "gradient", "blocks.0.expand.weight", [12, 5], 22)
    ]
    assert outcome(baselined("check", "latest")) == (1, "corrupt", recurrence, "drain")
    shown = baselined.text("compare", result.json["baseline"], "latest")
    assert (shown.code, "element [12, 5], bit 22" in shown.out) == (1, True)
    assert baselined("baseline", "promote", "latest").code == 2


def test_against_another_nodes_provisional_baseline_either_may_be_at_fault(baselined):
    result = baselined("run", *SMALL, *FLIP, "node=second", "fault.recurrence=persistent")
    assert outcome(result) == (3, "inconclusive", "persistent", "review")
    assert "Only first has given the baseline's bits" in result.json["reason"]


@needs_two_platforms
def test_another_instruction_set_drifts_until_it_is_promoted(baselined, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    result = baselined("run", *SMALL)
    assert outcome(result) == (1, "drift", None, "review")
    assert result.json["changes"]["ATEN_CPU_CAPABILITY"] == [None, "default"]
    assert result.json["changes"]["cpu_capability"][1] == "DEFAULT"
    assert result.json["divergence"]["step"] == 1
    assert outcome(baselined("check", "latest", "check.allow_drift=true")) == (0, "drift", None, "none")
    assert baselined("check", "latest", "check.allow_drift=true", "check.drift_rtol=1e-12").code == 1
    assert baselined("baseline", "promote", "latest").code == 0
    assert baselined("check", result.json["rerun"]).json["verdict"] == "match"
    assert len(baselined("baseline", "list").json) == 2


def test_a_new_platform_with_the_same_bits_catches_a_flip_and_inherits(baselined, monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    result = baselined("run", *SMALL, *FLIP)
    assert outcome(result) == (1, "corrupt", "transient", "drain")
    assert baselined("check", result.json["rerun"]).json["changes"] == {"NCCL_ALGO": [None, "Ring"]}
    assert baselined("check", result.json["rerun"]).json["changes"] == {}


def test_a_damaged_baseline_is_inconclusive(baselined):
    for path in (baselined.store / "traces").iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    result = baselined("run", *SMALL)
    assert outcome(result) == (3, "inconclusive", None, "review")
    assert path.name in result.json["reason"]


def test_a_missing_baseline_fails_in_ci_and_names_the_nearest_workload(baselined, monkeypatch):
    monkeypatch.setenv("CI", "true")
    result = baselined("run", *SMALL, "seed=1")
    assert outcome(result) == (3, "inconclusive", None, "review")
    assert "nearest known workload is 'encoder' (seed: 0 -> 1)" in result.json["reason"]


def test_a_dry_run_takes_one_step_and_neither_passes_nor_alarms(baselined):
    result = baselined("run", *SMALL, "dry_run=true")
    assert (*outcome(result)[:2], result.json["divergence"]) == (3, "inconclusive", None)
    run = Store(baselined.store).find_run("latest")
    assert (run.last_step, len(run.epochs)) == (1, 1)
    assert baselined("baseline", "promote", "latest").code == 2


def test_other_data_is_drift_and_the_same_data_saved_otherwise_matches(baselined, tmp_path):
    rows = [line.split("\t") for line in (ROOT / "data" / "sentences-train.tsv").read_text().splitlines()]
    evaluation = f"data.eval={ROOT / 'data' / 'sentences-eval.tsv'}"
    path = tmp_path / "saved by a spreadsheet, again.csv"

    def verdict():
        with path.open("w", encoding="utf-16", newline="") as file:
            csv.writer(file, delimiter=";").writerows(rows)
        return baselined("check", baselined("record", *SMALL, f"data.train={path}", evaluation).json["run"]).json

    assert verdict()["verdict"] == "match"
    del rows[1]
    changed = verdict()
    assert (changed["verdict"], list(changed["changes"])) == ("drift", ["data"])


def test_a_bad_data_file_exits_2_with_nothing_stored(cli, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine", "label": 1}\n{"text": "broken\n')
    result = cli("run", *SMALL, f"data.train={tmp_path / 'bad.jsonl'}")
    assert (result.code, "bad.jsonl" in result.err, "line 2" in result.err) == (2, True, True)
    assert "Traceback" not in result.err
    assert not [path for path in cli.store.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workload.num_attention_heads=3", "num_attention_heads"),
        ("device=cuda:63", "cuda"),
        ("fault.step=1 fault.tensor=head.2.wieght", "Did you mean 'head.2.weight'?"),
        ("expectations.data=[{type:expect_table_row_count_to_equal,value:1}]", "fails expect_table_row_count_to_equal"),
        ("expectations.run=[{type:expect_column_to_exits,column:x}]", "Did you mean 'expect_column_to_exist'?"),
    ],
)
def test_a_mistake_found_later_exits_2_with_no_run_stored(cli, override, message):
    result = cli("run", *SMALL, *override.split())
    assert (result.code, message in result.json["error"]) == (2, True), result.err
    assert Store(cli.store).ids("runs") == []


def test_a_crash_is_inconclusive_with_its_log_unless_a_digest_went_wrong_first(quirky, monkeypatch):
    monkeypatch.setenv("QUIRK", "crash")
    result = quirky("run", *QUIRKY)
    assert outcome(result) == (3, "inconclusive", None, "retry")
    assert "the bus fell off" in result.json["reason"] and "| RuntimeError: the bus fell off" in result.err
    assert "Traceback" in (quirky.store / "logs" / result.json["run"] / "rank-0.log").read_text()
    flipped = quirky("run", *QUIRKY, "fault.step=1", "fault.kind=buffer", "fault.bit=22")
    assert outcome(flipped) == (1, "corrupt", None, "drain")


def test_a_hang_is_inconclusive_with_its_log(quirky, monkeypatch):
    monkeypatch.setenv("QUIRK", "hang")
    result = quirky("run", *QUIRKY, "timeout=5")
    assert outcome(result) == (3, "inconclusive", None, "retry")
    assert "no step for 5 s" in result.json["reason"] and "about to hang" in result.err


def test_runs_that_disagree_make_no_baseline(cli, monkeypatch):
    monkeypatch.setenv("QUIRK", "noisy")
    result = cli("run", *QUIRKY)
    assert outcome(result) == (1, "nondeterministic", None, "review")
    assert (result.json["divergence"]["tensor"], cli("baseline", "list").json) == ("layer", [])


def test_nan_makes_no_baseline(cli):
    result = cli("run", *QUIRKY, "workload.learning_rate=inf")
    assert outcome(result) == (1, "nonfinite", None, "review")
    assert (result.json["metrics"]["train_loss"], cli("baseline", "list").json) == (None, [])


def test_slow_steps_are_confirmed_by_a_rerun(quirky, monkeypatch):
    monkeypatch.setenv("QUIRK", "slow")
    result = quirky("run", *QUIRKY, "check.max_slowdown=0.1")
    assert outcome(result) == (1, "slow", None, "drain")
    assert quirky("check", result.json["rerun"]).json["verdict"] == "match"
    unmet = quirky("check", result.json["rerun"], "expectations=impossible", *QUIRKY[2:])
    assert outcome(unmet) == (1, "unmet", None, "review")


def test_every_job_of_a_sweep_runs_and_any_failure_fails_it(baselined):
    result = baselined("run", "-m", *SMALL[:-1], "workload.num_attention_heads=3,2")
    assert [job["verdict"] for job in result.json["jobs"]] == ["inconclusive", "match"]
    assert (result.code, result.json["verdict"]) == (2, "inconclusive")


def test_a_resumed_run_has_the_unbroken_ones_digests_and_inference_loads_it(cli, tmp_path):
    unbroken = cli("record", *SMALL, f"checkpoint.dir={tmp_path}", "checkpoint.every=2").json
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == ["step-000002.pt", "step-000004.pt"]
    resumed = cli("record", *SMALL, f"resume={tmp_path / 'step-000002.pt'}").json
    assert "from step 3 to 4" in cli("compare", unbroken["run"], resumed["run"]).json["reason"]
    assert resumed["epochs"] == unbroken["epochs"]
    inference = ("action=infer", "steps=null", "epochs=1", f"init_from={tmp_path / 'step-000004.pt'}")
    metrics = cli("record", *SMALL, *inference).json["metrics"]
    assert (metrics["eval_loss"], metrics["latency_p50_ms"] > 0) == (unbroken["metrics"]["eval_loss"], True)


def test_a_third_run_breaks_the_tie_between_a_nodes_first_two(cli):
    check = cli("run", *SMALL, *FLIP).json
    assert (check["verdict"], check["recurrence"], check["suspects"]) == ("corrupt", "transient", [check["node"]])
    assert (check["drill"], check["divergence"]["bit"], len(cli("runs").json)) == (True, 22, 3)
    assert cli("baseline", "list").json == []


def test_a_flipped_bit_is_never_offered_for_promotion_whatever_else_changed(baselined, monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    run = Store(baselined.store).run(baselined("record", *SMALL, *FLIP).json["run"])
    real = replace(run, run=new_id(), faulted=False)
    Store(baselined.store).add_run(real)
    check = baselined("check", real.run, "check.allow_drift=true").json
    assert (check["exit_code"], check["drill"], "promote" in check["reason"]) == (1, False, False)
