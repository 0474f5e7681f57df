"""A forked start must be indistinguishable from a real one in all that trainprint records."""

import os
import subprocess
import sys

import pytest

from tests.forking.routing import REAL_START, TRAINING_VARIABLES
from tests.launch.jobs import TROUBLED, recorded
from tests.support import ROOT, SMALL

pytestmark = pytest.mark.skipif(bool(os.environ.get(REAL_START)), reason="nothing is forked")
IS_FORKED = "import sys; print('torch' in sys.modules)  # import torch"


def python(source, **variables):
    environment = os.environ | TRAINING_VARIABLES | variables
    return subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "job",
    [SMALL, TROUBLED, ("orchestrator=none", "--", sys.executable, ROOT / "tests" / "scripts" / "bugs.py", "numpy")],
    ids=["built-in", "own workload", "script"],
)
def test_a_forked_run_has_the_bits_and_platform_of_a_real_one(cli, monkeypatch, job):
    forked = recorded(cli, *job)
    monkeypatch.setenv(REAL_START, "1")
    real = recorded(cli, *job)
    assert (forked.fingerprint, forked.platform) == (real.fingerprint, real.platform)


@pytest.mark.parametrize(
    "name", ["ATEN_CPU_CAPABILITY", "MKL_CBWR", "OMP_NUM_THREADS", "PYTHONHASHSEED", "PYTHONPATH", REAL_START]
)
def test_a_variable_that_is_read_at_import_gets_a_real_start(name):
    assert python(IS_FORKED, UNRELATED="2").stdout == "True\n"
    assert python(IS_FORKED, **{name: "3"}).stdout == "False\n"


@pytest.mark.parametrize("command", [("record", "orchestrator=none"), ("guard",)])
def test_a_script_that_trainprint_starts_is_forked(cli, script, tmp_path, forked_audit, command):
    """One more variable among those that trainprint sets would otherwise double the time of the suite, unnoticed."""
    source = f"import sys; open({str(tmp_path / 'answer')!r}, 'w').write(str('torch' in sys.modules))  # import torch"
    cli(*command, *script(source))
    assert (tmp_path / "answer").read_text() == "True"


@pytest.mark.real_start
def test_the_marker_gets_a_real_start():
    assert python(IS_FORKED).stdout == "False\n"


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 15)", -15)]
)
def test_the_exit_status_comes_back(ending, code):
    assert python(f"import os, torch; {ending}").returncode == code


def test_unseeded_generators_differ_between_forks():
    source = "import random, numpy, torch; print(random.random(), numpy.random.rand(), torch.rand(()).item())"
    first, second = python(source).stdout.split(), python(source).stdout.split()
    assert len(set(first + second)) == 6
