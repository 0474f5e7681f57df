import os
import socket
import subprocess
import sys

import pytest
import torch

import trainprint
from tests.support import program
from trainprint.core.errors import UsageError
from trainprint.core.settings import Settings
from trainprint.flows.configure import configure
from trainprint.recorder.sink import Summary


@pytest.mark.parametrize("name", ["gpu[01-64]", "gpu01,gpu02", "rack1 gpu7", "gpu1;gpu2", "gpu*", "ALL", "a\u00a0b"])
def test_a_name_that_means_several_nodes_is_refused(name, tmp_path):
    with pytest.raises(UsageError, match="not the name of one node"):
        configure([f"node={name}"])
    with pytest.raises(UsageError, match="not the name of one node"):
        trainprint.record(torch.nn.Linear(1, 1), node=name, store=tmp_path)


@pytest.mark.parametrize("name", ["gpu01", "007", "1e3", "gpu-1.rack_2.example.org", "10.0.0.7", "nœud"])
def test_the_name_of_one_node_is_kept_as_typed(name):
    assert configure([f"node={name}"]).node == name


def test_the_stored_settings_of_an_older_run_with_such_a_name_still_load():
    stored = configure([]).model_dump(mode="json") | {"node": "rack1 gpu7"}
    assert Settings.model_validate(stored).node == "rack1 gpu7"


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"SLURMD_NODENAME": "gpu01"}, "gpu01"),
        ({"NODE_NAME": "pool-7", "KUBERNETES_SERVICE_HOST": "api"}, "pool-7"),
        ({"NODE_NAME": "built-in"}, socket.gethostname()),
    ],
)
def test_a_node_has_its_schedulers_name(monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert configure([]).node == Summary().host == name


def test_an_mpich_rank_does_not_take_the_name_of_the_first_host():
    show = "from trainprint.core.node_names import local_node_name; print(local_node_name())"
    command = [program("mpirun.mpich"), "-n", "1", "-genv", "SLURMD_NODENAME", "first", sys.executable, "-c", show]
    done = subprocess.run(command, env=os.environ | {"SLURMD_NODENAME": "own"}, capture_output=True, text=True)
    assert done.stdout == "own\n", done.stderr
