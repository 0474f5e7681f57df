import pytest
import torch

from tests.workloads.harness import CPU, Training, build_workload
from trainprint.core.errors import UsageError
from trainprint.training import memory

GIB = 2**30


@pytest.fixture
def limit_memory(tmp_path, monkeypatch):
    """Puts this process under a job's control group, whose parent holds the limit."""

    def limit(size, entry="0::/job/step", file="job/memory.max"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"{size}\n")
        (tmp_path / "own").write_text(f"3:cpu:/other\n{entry}\n")

    monkeypatch.setattr("trainprint.core.memory.CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("trainprint.core.memory.OWN_CGROUPS", tmp_path / "own")
    return limit


def require_fit(name, size, *, batch_size=1, training=True, processes=1, **options):
    built = build_workload(name, size, **options)
    memory.require_fit(*built, device=CPU, batch_size=batch_size, training=training, processes=processes)


def test_limits_of_either_cgroup_version_count(limit_memory):
    limit_memory("max")
    assert memory.host_memory() > 2**20
    limit_memory(2**20)
    assert memory.host_memory() == 2**20
    limit_memory(2**19, "4:memory:/job", "memory/job/memory.limit_in_bytes")
    assert memory.host_memory() == 2**19


@pytest.mark.parametrize(("name", "weights"), [("llama2-7b", "24.6"), ("mixtral-8x7b", "173.5")])
def test_a_model_too_large_says_what_it_needs(limit_memory, name, weights):
    limit_memory(GIB)
    with pytest.raises(UsageError, match=f"there is 1.0 GiB.* {weights} GiB of weights"):
        require_fit(name, "full")


def test_training_and_each_process_need_more(limit_memory):
    limit_memory(GIB)
    require_fit("gpt2-small", "full", training=False)
    for demand in ({"training": True}, {"training": False, "processes": 3}):
        with pytest.raises(UsageError, match="host memory"):
            require_fit("gpt2-small", "full", **demand)


@pytest.mark.parametrize("name", ["encoder", "bert-large", "gpt2-small", "llama2-7b", "resnet101"])
def test_a_small_model_with_a_huge_batch_is_refused(limit_memory, name):
    limit_memory(GIB)
    require_fit(name, "tiny", batch_size=128)
    with pytest.raises(UsageError, match="GiB of activations"):
        require_fit(name, "tiny", batch_size=10_000)


@pytest.mark.parametrize("name", ["encoder", "resnet101", "ctr"])
def test_the_estimate_is_what_training_holds_and_draws_no_random_numbers(name):
    training = Training(name)
    training.record()
    generator = torch.get_rng_state()
    need = memory.estimate(training.workload, training.dataset, batch_size=4, training=True)
    assert torch.equal(generator, torch.get_rng_state())
    moments = [value for state in training.optimizer.state.values() for value in state.values() if value.dim()]
    gradients = [gradient for gradient in training.gradients.values() if not gradient.is_sparse]
    assert need.optimizer == sum(tensor.nbytes for tensor in moments)
    assert need.gradients == sum(tensor.nbytes for tensor in gradients)
