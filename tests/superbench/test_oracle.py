import json
import subprocess
import sys
from pathlib import Path

import pytest

from trainprint.cli.main import main

ORACLE = Path(__file__).parent / "oracle"


@pytest.fixture
def replay(tmp_path, monkeypatch):
    def run(case, *flags, command="command.txt", expected="expected/*"):
        monkeypatch.chdir(ORACLE / case)
        code = main([*Path(command).read_text().split(), "--output-dir", str(tmp_path), *flags])
        (theirs,) = Path().glob(expected)
        return code, (tmp_path / theirs.name).read_text(), theirs.read_text()

    return run


@pytest.mark.parametrize(
    ("case", "flags", "exit_code"),
    [
        ("01-variance", [], 1),
        ("02-value-failure-missing", ["--allow-missing", "--exit-zero"], 0),
        ("05-baseline-fix-threshold", [], 0),
        ("06-summary-aggregate", [], 0),
    ],
)
def test_output_is_superbenchs_to_the_byte(replay, case, flags, exit_code):
    code, ours, theirs = replay(case, *flags)
    assert (code, ours) == (exit_code, theirs)


def test_deterministic_baseline_is_superbenchs_where_nodes_agree(replay):
    code, ours, theirs = replay("04-deterministic", command="command-baseline.txt", expected="baseline.json")
    assert (code, ours) == (0, theirs)


@pytest.mark.parametrize(
    ("case", "nodes"), [("02-value-failure-missing", {"ebro"}), ("04-deterministic", {"esino", "fiora"})]
)
def test_only_nodes_with_missing_values_get_another_verdict(replay, case, nodes):
    _, ours, theirs = replay(case)
    pairs = zip(json.loads(ours), json.loads(theirs), strict=True)
    changed = {a["index"]: a["diagnosis/category"] for a, b in pairs if a["diagnosis/accept"] != b["diagnosis/accept"]}
    assert changed == dict.fromkeys(nodes, "FailedTest")


def test_deterministic_diagnosis_differs_only_in_digits_and_the_sign_below_zero(replay):
    _, ours, theirs = replay("04-deterministic", "--allow-missing")
    for old, new in {
        "4.5920 VAL: 4.5920 VAR: 0.00%": "4.591975371042888 VAL: 4.591975529988606 VAR: 3.5e-06%",
        "-0.0059 VAL: -0.0059 VAR: 0.00%": "-0.0058877284949024515 VAL: -0.005887728650122881 VAR: -2.6e-06%",
        "-291.92%": "291.92%",
    }.items():
        theirs = theirs.replace(old, new)
    assert json.loads(ours, parse_float=lambda text: round(float(text), 10)) == json.loads(theirs)


def test_no_heavy_library_is_loaded(tmp_path):
    code = (
        "import sys; from trainprint.cli.main import main; assert main(sys.argv[1:]) == 1;"
        "assert not {'torch', 'prefect', 'great_expectations', 'pandas', 'hydra'} & set(sys.modules)"
    )
    words = (ORACLE / "01-variance/command.txt").read_text().split()
    subprocess.run(
        [sys.executable, "-c", code, *words, "--output-dir", tmp_path], cwd=ORACLE / "01-variance", check=True
    )
