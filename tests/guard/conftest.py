import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread_and_no_mode_left_behind():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
    assert torch._C._len_torch_dispatch_stack() == 0
