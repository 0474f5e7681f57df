import sys

import pytest

from tests.support import ROOT, SMALL

pytestmark = pytest.mark.usefixtures("forked_audit")
BUGS = ("--", sys.executable, ROOT / "tests" / "scripts" / "bugs.py")


def test_labels_numbered_from_a_set_need_the_hash_seed(cli, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    result = cli("audit", "--runs", "2", *BUGS, "set")
    assert (result.code, result.json["reproducible"], result.json["remedies"]) == (1, False, ["hash_seed"])
    assert [result.json["divergence"][name] for name in ("step", "kind", "tensor")] == [1, "input", "target"]
    assert "PYTHONHASHSEED=0" in result.json["lines"][0]


def test_noise_from_unseeded_numpy_needs_a_seed(cli):
    result = cli.text("audit", "--runs", "2", *BUGS, "numpy")
    assert result.code == 1
    assert "input '0': the batch differs before the model sees it" in result.out
    assert "With seed, 2 runs agree, and 2 more confirm it" in result.out
    assert "numpy.random.seed(0)" in result.out and "\\n" not in result.out
    explained = cli("explain", "latest")
    assert (explained.code, explained.json["operator"]) == (0, None)
    assert "No operator is at fault" in explained.json["reason"]


def test_varied_settings_of_a_run_that_repeats(cli):
    vary = ["--vary", "seed=0,1", "--vary", "UNRELATED_VARIABLE=a,b"]
    result = cli("audit", *SMALL, "--runs", "2", *vary)
    assert (result.code, result.json["reproducible"], result.json["remedies"]) == (0, True, [])
    moved = [(each["setting"], each["moves_bits"]) for each in result.json["variations"]]
    assert moved == [("seed", True), ("UNRELATED_VARIABLE", False)]


@pytest.mark.parametrize("words", [["--runs", "1"], ["--vary", "threads=1"], ["--vary", "thread=1,2"]])
def test_bad_usage(cli, words):
    assert cli("audit", *words).code == 2
    assert not cli.store.exists()
