"""A drift against a calibrated baseline says which kind it is."""

import sys
from pathlib import Path

import pytest

import trainprint

JOB = ("orchestrator=none", "name=before")
TRAIN = ("--", sys.executable, "train.py")


@pytest.fixture
def cli(calibrated, tmp_path):
    return calibrated.copy_to(tmp_path / "store")


def test_run_says_which_kind_a_drift_is(cli):
    result = cli("run", *JOB, *TRAIN, "epsilon").json
    assert (result["verdict"], result["diff"]["result"]) == ("drift", "different")
    assert result["diff"]["first"]["module"] == "norm" and "'norm'" in result["reason"]
    assert trainprint.check(result["run"], store=cli.store).diff.first.module == "norm"


def test_allow_drift_goes_by_the_diff(cli, script, monkeypatch, tmp_path):
    """The bug moves every loss and norm by far less than check.drift_rtol."""
    source = "import os, runpy, sys, torch\nsys.argv[1:] = os.environ['CHANGE'].split()\nrunpy.run_path('train.py')"
    job = ("orchestrator=none", "name=stack", "check.allow_drift=true", "calibrate=true", *script(source, "stack.py"))
    monkeypatch.setenv("CHANGE", "")
    assert cli("run", *job).json["verdict"] == "baselined"
    job = tuple(word for word in job if word != "calibrate=true")
    for change, code, kind in (("other_order", 0, "rounding"), ("epsilon", 1, "different")):
        monkeypatch.setenv("CHANGE", f"without_onednn {change}")
        result = cli("run", *job)
        assert (result.json["verdict"], result.json["diff"]["result"], result.code) == ("drift", kind, code)


def test_a_fleet_finds_out_once(cli):
    records = [cli("record", *JOB, f"node=n{number}", *TRAIN, "other_order") for number in range(3)]
    assert ["replaying" in each.err for each in records] == [True, False, False]
    judgement = cli("fleet", "check", "--nodes", "n[0-2]")
    assert "replaying" not in judgement.err
    rows = [row for row in judgement.json["nodes"] if row["node"] in ("n0", "n1", "n2")]
    assert [(row["verdict"], row["diff"]["result"]) for row in rows] == [("drift", "rounding")] * 3


def test_prune_deletes_sketches_and_diffs_with_their_run(cli):
    baseline = cli("show", "before@baseline").json["run"]
    other = cli("diff", baseline, *TRAIN, "epsilon").json["runs"][1]
    cli("diff", other, baseline)

    def owners(folder):
        return {path.relative_to(folder).parts[0] for path in folder.rglob("*.parquet")}

    folders = [Path(cli.store, name) for name in ("sketches", "diffs")]
    assert [owners(folder) for folder in folders] == [{baseline, other}] * 2
    assert cli("prune", "--older-than", "0s").code == 0
    assert [owners(folder) for folder in folders] == [{baseline}] * 2


def test_the_tables_are_ready_for_pandas(calibrated):
    runs = trainprint.runs(store=calibrated.store).to_pandas()
    assert runs["name"].tolist() == ["before"] * 2 and runs["platform.device_type"].tolist() == ["cpu"] * 2
    assert not [name for name in runs if str(runs[name][0]).startswith("{")]
    trace = trainprint.trace("before@baseline", store=calibrated.store).to_pandas()
    gradients = trace[(trace["kind"] == "gradient") & (trace["tensor"] == "head.bias")]
    assert gradients["step"].tolist() == [1, 2, 3] and gradients["digest"].nunique() == 3
