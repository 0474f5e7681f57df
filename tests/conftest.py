import fcntl
import os
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from tests.forking import routing
from tests.support import Cli
from trainprint.core.offline import switch_off_telemetry
from trainprint.core.plan import NUMERIC_VARIABLES

FORK_FOLDER = "TRAINPRINT_TEST_FORK_FOLDER"
# test_explain leads because it has a test that runs alone, which later would wait for a long one to end.
LONGEST_FILES = (
    "explain live served_pages scripts diff first_release orchestrator run concurrency manual whole_training "
    "parameter_server hard_cases frameworks launchers recording causes findings hidden_inputs command ranks"
)

# They take minutes and need root. `make test-cluster` names the folder, and so runs them.
collect_ignore = ["cluster"]

switch_off_telemetry()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for variable in ("CI", "TRAINPRINT_STORE", "PREFECT_API_URL", "SLURMD_NODENAME", "NODE_NAME"):
    os.environ.pop(variable, None)
# These tests expect the CPU wherever `device` is left at `auto`. `make test-gpu` does not load this file.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        folder = os.environ[FORK_FOLDER] = tempfile.mkdtemp(prefix="forks-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
        routing.prepare(folder, NUMERIC_VARIABLES)
    routing.install(os.environ[FORK_FOLDER])


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that both of xdist's workers finish at about the same time."""
    places = {f"test_{name}": place for place, name in enumerate(LONGEST_FILES.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Apply the `real_start` marker. A fixture could not, since a module's fixtures are set up before it."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("real_start"):
            patch.setenv(routing.REAL_START, "1")
        return (yield)


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory) -> Path:
    """The one folder that all of xdist's workers have in common."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def _own_prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(scope="module", autouse=True)
def _environment_of_the_module():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _environment_of_the_test():
    """A command that runs in this process may set variables, which would stop later starts from being forked."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    """A run notes whether its process has used torch.compile, and torch counts that for the life of the process."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.counters.clear()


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


@pytest.fixture
def forked_audit(monkeypatch):
    """Set the hash seed and thread count. An audit imposes neither, so its trainings would all start for real."""
    for name, value in routing.TRAINING_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def script(tmp_path):
    """Write a user's script, and return the words that run it: `cli("run", "orchestrator=none", *script(source))`."""

    def write(source, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return "--", sys.executable, tmp_path / name

    return write
