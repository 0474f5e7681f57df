from functools import partial

import pytest

from tests.launch.forked import Forked


@pytest.fixture
def forked(monkeypatch):
    """Start ranks with no torchrun. Call it with each rank's host, to pretend that there are several."""

    def place(*nodes):
        monkeypatch.setattr("trainprint.launch.execution.launch_ranks", partial(Forked, nodes=nodes))

    place()
    return place
