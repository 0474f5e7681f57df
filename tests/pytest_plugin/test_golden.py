"""The `trainprint_golden` fixture, in a user's own test suite."""

import os
import subprocess
import sys
from functools import partial

from tests.forking import routing

TRAINING = """
import os, torch

def train(width):
    changes = os.environ.get("CHANGES", "").split()
    torch.backends.mkldnn.enabled = "platform" not in changes
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.LayerNorm(8, 1e-6 if "bug" in changes else 1e-5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        x, y = torch.randn(16, width), torch.randn(16, 8)
        x, y = (x.flip(0), y.flip(0)) if "order" in changes else (x, y)
        (model(x) - y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

if __name__ == "__main__":
    train(24)
"""
TESTS = """
import functools, os, sys

def train(width):
    import training
    training.train(width)

def test_training(trainprint_golden):
    training = functools.partial(train, 24) if "FUNCTION" in os.environ else [sys.executable, "training.py"]
    trainprint_golden(training, steps=int(os.environ.get("STEPS", 3)))

def test_lambda(trainprint_golden):
    trainprint_golden(lambda: train(24))
"""
FORKING = f"""
import os, runpy
runpy.run_path({routing.__file__!r})["install"](os.environ["TRAINPRINT_TEST_FORK_FOLDER"])
"""


def run_pytest(folder, *options, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "--import-mode=importlib", *options]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


def test_a_golden_file_through_its_life(tmp_path):
    for name, source in {"training.py": TRAINING, "test_model.py": TESTS, "conftest.py": FORKING}.items():
        (tmp_path / name).write_text(source)
    golden = tmp_path / "goldens/test_model/test_training.zip"
    run = partial(run_pytest, tmp_path, "-k", "test_training")

    missing = run_pytest(tmp_path, CI="1")
    assert "2 failed" in missing.stdout and not golden.exists()
    assert "none is written in CI" in missing.stdout and "top level of a module" in missing.stdout

    written = run()
    assert written.returncode == 0 and "wrote the golden file" in written.stdout, written.stdout
    content = golden.read_bytes()
    as_function = run(CI="1", FUNCTION="1")
    assert as_function.returncode == 0, as_function.stdout
    assert "by rounding only" in run(CHANGES="order").stdout
    assert run(CHANGES="order platform").returncode == 0
    assert "different: At step 1, '1'" in run(CHANGES="bug platform").stdout
    assert "holds 3 steps" in run(STEPS="2").stdout
    assert golden.read_bytes() == content

    assert run("--trainprint-update", CHANGES="bug").returncode == 0
    assert run(CHANGES="bug").returncode == 0


def test_loading_the_plugin_imports_nothing_slow(tmp_path):
    (tmp_path / "test_imports.py").write_text(
        "import sys\n"
        "def test():\n"
        "    assert 'trainprint.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'pyarrow', 'pydantic', 'hydra'} & set(sys.modules)\n"
    )
    result = run_pytest(tmp_path, "-p", "trainprint", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert result.returncode == 0, result.stdout
