"""`format_1` and `format_1.zip` are what the first release wrote. Never make them anew: users hold such files."""

import shutil
from pathlib import Path

import pytest

from tests.store.making import cli
from trainprint.core.settings import Settings
from trainprint.store.fleets import fleet_ids, read_clears, read_fleet
from trainprint.store.operators import read_traced_step
from trainprint.store.store import Store
from trainprint.store.traces import read_steps

HERE = Path(__file__).parent
BASELINE = "20261225-112017-0957415135a"
SECOND_NODE = "20261225-112027-00885797f40"
FAULTED = "20261225-112032-369749c8c04"
TWO_RANKS = "20261225-112039-2083387956d"
SCRIPT = "20261225-112054-8150f06972a"
FLIP = {"step": 2, "kind": "gradient", "tensor": "head.weight", "index": [3, 5], "bit": 9}


@pytest.fixture
def released(tmp_path):
    return Store(shutil.copytree(HERE / "format_1", tmp_path / "released"))


@pytest.fixture(params=["store", "archive"])
def opened(request, released, store):
    if request.param == "store":
        return released
    assert cli(store, "import", HERE / "format_1.zip").code == 0
    return store


def test_every_run_and_baseline_opens(opened):
    assert cli(opened, "verify").code == 0
    nodes = [run["node"] for run in cli(opened, "runs", "--json").json]
    assert nodes == ["first", "first", "second", "bad", "bad", "pair", "first", "first"]
    baselines = cli(opened, "baseline", "list", "--json").json
    assert {row["name"]: row["run"] for row in baselines} == {"lstm": BASELINE, "script": SCRIPT}
    assert [rank["tensors"] for rank in cli(opened, "show", TWO_RANKS, "--json").json["ranks"]] == [151, 151]


def test_a_run_that_was_never_examined_does_not_pass_a_test_of_its_findings(released, tmp_path):
    (tmp_path / "expectations").mkdir()
    (tmp_path / "expectations" / "none.yaml").write_text(
        "findings: [{type: expect_table_row_count_to_equal, value: 0}]"
    )
    for words in (["check.findings=fail"], ["--config-dir", tmp_path, "expectations=none"]):
        verdict = cli(released, "check", SECOND_NODE, *words, "--json").json
        assert (verdict["verdict"], "not examined" in verdict["reason"]) == ("unmet", True)


def test_stored_runs_get_the_verdicts_that_they_got(opened):
    assert cli(opened, "check", SECOND_NODE, "--json").json["verdict"] == "match"
    faulted = cli(opened, "check", FAULTED, "--json").json
    assert faulted["verdict"] == "corrupt"
    assert FLIP.items() <= faulted["divergence"].items()


def test_a_traced_step_opens(opened):
    operators = read_traced_step(opened, SCRIPT, 2)[0]
    assert [row["phase"] for row in operators] == ["forward"] * 4 + ["backward"] * 2 + ["optimizer"] * 2


def test_verdicts_judgements_and_clears_open(released, tmp_path):
    (check,) = cli(released, "show", FAULTED, "--json").json["checks"]
    assert (check["verdict"], check["recurrence"], check["next"]) == ("corrupt", "transient", "drain")
    (fleet,) = fleet_ids(released)
    verdicts = {row.node: row.verdict for row in read_fleet(released, fleet)}
    assert verdicts == {"bad": "corrupt", "pair": "inconclusive", "first": "match", "second": "match"}
    (clear,) = read_clears(released, [])
    assert (clear.node, clear.reason, clear.runs) == ("bad", "memory replaced", [FAULTED])
    for subject in ([FAULTED], ["--fleet"], ["--node", "bad"]):
        assert cli(released, "report", *subject, "--output", tmp_path / "page.html").code == 0
        assert "head.weight" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("run_id", [BASELINE, TWO_RANKS, SCRIPT])
def test_stored_settings_still_load(released, run_id):
    stored = released.run(run_id).settings
    assert Settings.model_validate(stored).steps == stored["steps"]


def test_a_run_of_today_finds_the_stored_baseline_and_starts_from_its_bits(released):
    today = released.run(cli(released, "record", "workload=lstm", "steps=3", "orchestrator=none", "--json").json["run"])
    then = released.run(BASELINE)
    assert today.workload.key == then.workload.key == "84d9732f77d0d2663888e317"

    # What is computed may differ with the platform. Names, order, first weights and inputs may not.
    ours, theirs = (
        [row for _, rows in read_steps(released, run.ranks[0].trace) for row in rows.to_pylist()]
        for run in (today, then)
    )
    assert len(theirs) == 121
    for mine, stored in zip(ours, theirs, strict=True):
        is_given = stored["step"] == 0 or stored["kind"] == "input"
        for column in ("step", "kind", "tensor", "dtype", "shape", *(["digest"] if is_given else [])):
            assert mine[column] == stored[column]
