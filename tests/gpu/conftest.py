"""These checks take the GPU if they can see one, and the CPU otherwise. `make test` hides it from them."""

import pytest
import torch

from tests.gpu.jobs import Jobs


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def jobs(device, tmp_path_factory):
    made = Jobs(device, tmp_path_factory.mktemp("jobs"))
    yield made
    made.close()


@pytest.fixture
def strict():
    before = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    yield
    torch.use_deterministic_algorithms(before[0])
    torch.set_num_threads(before[1])


@pytest.fixture(autouse=True)
def _free_the_card(device):
    yield
    if device.type == "cuda":
        torch.cuda.empty_cache()
