"""`trainprint diff` on a user's script, with real replays."""

import sys
import zipfile
from pathlib import Path

import pytest
import torch

import trainprint
from tests.support import SMALL, Cli
from trainprint.diffing import side

TRAIN = ("--", sys.executable, "train.py")


@pytest.fixture
def diff(calibrated):
    return lambda changes: calibrated("diff", "before@baseline", *TRAIN, *changes.split())


def place(result):
    return tuple(result.json["first"][name] for name in ("step", "kind", "module"))


@pytest.mark.parametrize("changes", ["renamed", "traced"])
def test_the_same_bits_are_equal_whatever_is_named_or_recorded(diff, calibrated, changes):
    result = diff(changes)
    assert (result.code, result.json["result"], result.json["first"]) == (0, "equal", None)
    assert "replaying" not in result.err
    assert calibrated("compare", *result.json["runs"]).code == 0


@pytest.mark.parametrize("changes", ["other_order stated_epsilon by_hand", "renamed micro_batches", "bf16_weights"])
def test_harmless_changes_are_rounding(diff, changes):
    result = diff(changes)
    assert (result.code, result.json["result"], result.json["first"]) == (0, "rounding", None), result.json["reason"]
    assert 0 < result.json["resolution"] < 1e-6
    assert {row["rung"] for row in result.json["tensors"]} == {"native", "fp64"}


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ("epsilon bf16_weights", (1, "activation", "norm"), "train.py:"),
        ("backward renamed", (1, "gradient", "norm"), "backward pass"),
        ("micro_batches not_divided", (1, "gradient", "head"), "every gradient is 2 times"),
        ("frozen other_order", (1, "gradient", "conv"), "no gradient on the second side"),
        ("decay other_order", (1, "weight", "conv"), "weight decay"),
        ("average other_order", (2, "weight", "Network#2.conv"), "the code that updates it"),
        ("afterwards other_order", (3, "weight", "head"), "the training ends with another"),
        ("nan", (2, "gradient", "head"), "NaN"),
    ],
)
def test_a_bug_is_different_at_its_place(diff, changes, expected, words):
    result = diff(changes)
    assert (result.code, result.json["result"], place(result)) == (1, "different", expected), result.json["reason"]
    assert words in result.json["reason"]


def test_a_hidden_cast_is_precision_whichever_side_has_it(diff, calibrated):
    result = diff("cast")
    assert (result.code, result.json["result"]) == (1, "precision")
    assert "the second side is less exact than fp32" in result.json["reason"]
    assert result.json["first"]["error"] > 100 * result.json["first"]["tolerance"]
    swapped = trainprint.diff(*reversed(result.json["runs"]), store=calibrated.store)
    assert swapped.result == "precision" and "the first side is less exact" in swapped.reason


@pytest.mark.parametrize(
    ("changes", "words"),
    [("seed", "start from other weights"), ("data", "other data at step 1"), ("crash", "the disk is away")],
)
def test_sides_that_cannot_be_lined_up_are_inconclusive(diff, changes, words):
    result = diff(changes)
    assert (result.code, result.json["result"]) == (3, "inconclusive")
    assert words in result.json["reason"]


def test_unrelated_trainings_are_refused_before_any_replay(calibrated):
    result = calibrated("diff", "before@baseline", "workload=lstm", "steps=3")
    assert (result.code, "unrelated trainings" in result.json["reason"], "replaying" in result.err) == (3, True, False)


def test_flattened_shards_are_not_taken_for_a_bug(calibrated):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    result = calibrated("diff", "before@baseline", "--", sys.executable, *launcher, "train.py")
    assert result.code == 3 and "FSDP2" in result.json["reason"]


def test_other_dropout_masks_are_named(cli, project):
    first = cli("record", "orchestrator=none", *TRAIN, "dropout").json["run"]
    assert cli("diff", first, *TRAIN, "dropout", "other_order").json["result"] == "rounding"
    result = cli("diff", first, *TRAIN, "dropout", "micro_batches")
    assert result.code == 3 and "set dropout to 0" in result.json["reason"]


def test_what_has_no_counterpart_is_listed(diff):
    result = diff("spare other_order").json
    assert result["result"] == "rounding" and "'spare'" in " ".join(result["notes"])
    assert [row["error"] for row in result["tensors"] if row["tensor"] == "spare"] == [None]


def test_weights_from_a_checkpoint_line_up_with_drawn_ones(diff):
    diff("checkpoint")
    assert diff("checkpoint other_order").json["result"] == "rounding"
    assert diff("checkpoint decay").json["result"] == "different"


def test_without_fp64_the_answer_says_so_and_is_coarser(diff):
    result = diff("fp32_only other_order").json
    assert result["result"] == "rounding" and "fp64 could not run" in result["reason"]
    assert result["resolution"] > 5e-7 and "this kernel takes fp32" in result["notes"][0]
    assert diff("fp32_only decay").json["result"] == "different"


def test_a_model_too_large_for_fp64_is_not_tried(diff, monkeypatch):
    monkeypatch.setattr(side, "host_memory", lambda: 1000)
    result = diff("other_order")
    assert "too large for this memory" in result.json["notes"][0] and "in fp64" not in result.err


def test_a_side_that_no_longer_replays_says_how_to_calibrate(cli, project):
    Path("edited.py").write_text(Path("train.py").read_text())
    first = cli("record", "orchestrator=none", "--", sys.executable, "edited.py").json["run"]
    Path("edited.py").write_text(Path("train.py").read_text().replace("0.01", "0.02"))
    result = cli("diff", first, "--", sys.executable, "edited.py")
    assert result.code == 3
    assert "no longer as recorded" in result.json["reason"] and "record calibrate=true" in result.json["reason"]


def test_a_training_that_does_not_repeat_cannot_be_calibrated(cli, project):
    result = cli("record", "orchestrator=none", "calibrate=true", *TRAIN, "unseeded")
    assert result.code == 3 and "does not repeat" in result.json["error"]


def test_calibrating_changes_neither_the_bits_nor_what_the_script_saved(cli, project):
    plain = cli("record", "orchestrator=none", *TRAIN, "saves").json
    saved = torch.load("final.pt")
    assert not (cli.store / "sketches").exists()
    assert (
        cli("record", "orchestrator=none", "calibrate=true", *TRAIN, "saves").json["fingerprint"]
        == plain["fingerprint"]
    )
    torch.testing.assert_close(torch.load("final.pt"), saved, rtol=0, atol=0)


def test_an_archive_carries_the_calibration(calibrated, tmp_path):
    archive, elsewhere = tmp_path / "before.trainprint", Cli(tmp_path / "elsewhere")
    calibrated("export", "before@baseline", "--output", archive)
    result = elsewhere("diff", archive, *TRAIN, "epsilon")
    assert (place(result), result.err.count("replaying")) == ((1, "activation", "norm"), 1)
    damaged = tmp_path / "damaged.zip"
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(damaged, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[: -20 if name.endswith("fp64-noise.parquet") else None])
    refused = elsewhere("diff", damaged, result.json["runs"][1])
    assert refused.code > 1 and "fp64-noise.parquet" in refused.json["error"]


def test_a_built_in_workload_keeps_its_settings_on_the_other_side(cli):
    cli("run", *SMALL, "workload.dropout=0")
    result = cli("diff", "encoder@baseline", "precision=bf16")
    assert (result.json["result"], "noise of bf16" in result.json["reason"]) == ("rounding", True)
    assert cli("diff", "encoder@baseline", "engine=ps").json["result"] == "rounding"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["before@baseline"], "needs another side"),
        (["before@baseline", "seed=1"], "after '--'"),
        (["befor@baseline", "latest"], "before"),
        (["absent.zip", "latest"], "no file"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(calibrated, words, message):
    result = calibrated("diff", *words)
    assert result.code == 2 and message in result.json["error"]
