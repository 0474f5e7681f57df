"""Tests on several hosts and under real schedulers. They need root, and `make test-cluster` runs them."""

import os
from pathlib import Path

import pytest

from tests.cluster.hosts import Host
from tests.forking.routing import REAL_START
from tests.support import ROOT


@pytest.fixture(scope="session", autouse=True)
def _programs():
    with pytest.MonkeyPatch.context() as patch:
        folders = [*ROOT.glob(".tools/seaweedfs/bin"), *ROOT.glob(".tools/kubernetes/bin")]
        folders += [*ROOT.glob(".tools/openmpi/bin"), *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
        patch.setenv("PATH", os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, folders)]))
        patch.setenv(REAL_START, "1")
        yield


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One host, which has only loopback."""
    with Host("head", tmp_path_factory.mktemp("host")) as host:
        yield host
