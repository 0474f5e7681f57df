import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT, SMALL, Cli
from trainprint.digests.ulps import distance

SCRIPT = ROOT / "tests" / "scripts" / "bugs.py"


@pytest.mark.alone
def test_a_racing_indexing_backward_is_named_and_cured(cli, tmp_path, forked_audit):
    audit = cli("audit", "threads=2", "--runs", "3", "--", sys.executable, SCRIPT, "race").json
    assert (audit["reproducible"], audit["remedies"]) == (False, ["deterministic_algorithms"])
    assert (audit["divergence"]["kind"], audit["divergence"]["tensor"]) == ("gradient", "param.4")

    result = cli("explain", "latest", "--output", tmp_path / "ticket")
    operator = result.json["operator"]
    assert operator, result.out
    assert ("index_put" in operator["name"], operator["phase"], operator["output_shape"]) == (True, "backward", [10, 8])
    path, line = operator["source"].rsplit(":", 1)
    assert (path, SCRIPT.read_text().splitlines()[int(line) - 1].strip()) == (str(SCRIPT), "picked = table[rows]")
    assert 0 < operator["difference"]["differing"] <= operator["difference"]["compared"] == 80
    assert "trainprint" not in (tmp_path / "ticket" / "reproduce.py").read_text()
    again = subprocess.run([sys.executable, result.json["reproducer"], "50"], capture_output=True, text=True)
    assert (again.returncode, "different result(s) in 50 runs" in again.stdout) == (1, True), again.stderr


@pytest.fixture(scope="module")
def baselined(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("explain") / "store")
    good = cli("record", *SMALL).json["run"]
    assert cli("baseline", "promote", good).code == 0
    return cli, good


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="there is one instruction set here")
def test_a_step_brought_from_elsewhere_explains_a_drift(baselined, tmp_path, monkeypatch):
    there, good = baselined[0].copy_to(tmp_path / "there"), baselined[1]
    assert there("explain", good, "--save-step", "1").code == 0
    assert there("export", "--output", tmp_path / "good.archive").code == 0
    here = Cli(tmp_path / "here")
    assert here("import", tmp_path / "good.archive").code == 0
    with monkeypatch.context() as patch:
        patch.setenv("ATEN_CPU_CAPABILITY", "default")
        here("record", *SMALL)

    result = here("explain", "latest", "--output", tmp_path / "ticket")
    operator = result.json["operator"]
    assert good not in result.err
    (note,) = result.json["notes"]
    assert (result.code, note.endswith("its rounding: numeric variables.")) == (0, True)
    assert operator["module"].startswith("blocks.0") and "encoder.py:" in operator["source"]
    assert operator["difference"]["max_ulps"] > 0
    again = subprocess.run([sys.executable, result.json["reproducer"], "2"], capture_output=True, text=True)
    assert (again.returncode, "The saved result is among them" in again.stdout) == (0, True), again.stderr


def test_a_fault_that_does_not_come_back_is_said_so(baselined):
    cli, _ = baselined
    result = cli("explain", cli("record", *SMALL, "fault.step=2", "fault.bit=22").json["run"])
    assert (result.code, result.json["operator"]) == (3, None)
    assert "did not come back" in result.json["reason"]
    assert "does not repeat its trace" in result.json["notes"][0]


def test_a_flip_in_memory_is_not_blamed_on_the_operator_that_reads_it(baselined):
    cli, _ = baselined
    fault = [
        "fault.step=2",
        "fault.kind=activation",
        "fault.tensor=head.0",
        "fault.bit=22",
        "fault.recurrence=persistent",
    ]
    result = cli("explain", cli("record", *SMALL, *fault).json["run"]).json
    assert result["operator"] is None
    assert "'head.1'" in result["reason"] and "its input differs already" in result["reason"]


@given(st.sampled_from(["float16", "float32", "float64"]), st.floats(-1000, 1000), st.integers(0, 9))
def test_ulps_count_the_numbers_between(dtype, start, steps):
    first = last = np.array([start, 1], dtype)
    for _ in range(steps):
        last = np.nextafter(last, np.array([np.inf, 1], dtype))
    found = distance(dtype, first.tobytes(), last.tobytes())
    crosses_zero = np.signbit(first[0]) and not np.signbit(last[0])
    assert (found.differing, found.compared, found.max_ulps) == (int(steps > 0), 2, steps + crosses_zero)
