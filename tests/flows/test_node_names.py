import pytest
import torch

import trainprint
from trainprint.core.errors import UsageError
from trainprint.core.settings import Settings
from trainprint.flows.configure import configure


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
