import contextlib
import shutil
import sys

import pytest

from tests.support import ROOT, Cli


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Work in a folder that holds tests/scripts/changes.py as train.py."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(ROOT / "tests/scripts/changes.py", folder / "train.py")
    with contextlib.chdir(folder):
        yield folder


@pytest.fixture(scope="module")
def calibrated(project, tmp_path_factory):
    """A store in which the unchanged script is calibrated, and is the baseline of the name `before`."""
    cli = Cli(tmp_path_factory.mktemp("calibrated") / "store")
    result = cli("run", "orchestrator=none", "calibrate=true", "name=before", "--", sys.executable, "train.py")
    assert result.json["verdict"] == "baselined", result
    return cli
