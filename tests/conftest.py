import fcntl
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import Cli
from trainprint.core.offline import switch_off_telemetry

switch_off_telemetry()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for variable in ("CI", "TRAINPRINT_STORE", "PREFECT_API_URL"):
    os.environ.pop(variable, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory) -> Path:
    """The one folder that all of xdist's workers have in common."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def _own_prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(autouse=True)
def _cores(request, shared_folder):
    """A test marked `alone` has the machine to itself: a race between two threads needs two free cores."""
    with open(shared_folder / "turnstile.lock", "w") as turnstile, open(shared_folder / "cores.lock", "w") as cores:
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        fcntl.flock(cores, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        yield
        fcntl.flock(cores, fcntl.LOCK_UN)


@pytest.fixture
def cli(tmp_path) -> Cli:
    return Cli(tmp_path / "store")
