import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.workloads.harness import build_workload
from trainprint.workloads.portable import Stream, permutation


def test_the_numbers_never_change():
    """Stored baselines start from these bits."""
    weights = torch.empty(2**18 + 3)
    Stream(42, "weight", "fc").fill_uniform(weights, 0.02)
    drawn = [weights, Stream(42, "a").normal(5, 7), Stream(42, "b").integers(128, 9), permutation(100, 42, 1)]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in drawn))
    assert digest.hexdigest()[:16] == "cdc55958bbea1506"


def test_the_distributions_have_the_stated_spread():
    uniform = torch.empty(200_000)
    Stream(0).fill_uniform(uniform, 0.5)
    for values in (uniform * 2, Stream(0).normal(200_000)):
        assert values.mean() == pytest.approx(0, abs=0.01)
        assert values.std() == pytest.approx(1, abs=0.01)


def test_memory_layout_does_not_move_the_numbers():
    plain, transposed = torch.empty(3, 5), torch.empty(5, 3).t()
    for tensor in (plain, transposed):
        Stream(0).fill_uniform(tensor, 1)
    assert torch.equal(plain, transposed)


@given(st.integers(20, 300), st.integers(0, 2**64), st.integers(0, 100))
def test_each_epoch_has_its_own_order_of_all_samples(count, seed, epoch):
    order = permutation(count, seed, epoch).tolist()
    assert sorted(order) == list(range(count))
    assert order != permutation(count, seed, epoch + 1).tolist()
    assert order != permutation(count, seed + 1, epoch).tolist()


def test_initialize_knows_norms_biases_padding_and_tied_weights():
    output, embedding, norm = nn.Linear(8, 10), nn.Embedding(10, 8, padding_idx=3), nn.LayerNorm(8)
    embedding.weight = output.weight
    nn.init.zeros_(norm.weight)
    build_workload("lstm")[0].initialize(nn.Sequential(output, embedding, norm), seed=0)
    assert embedding.weight is output.weight
    assert embedding.weight.any(dim=1).tolist() == [row != 3 for row in range(10)]
    assert norm.weight.eq(1).all()
    assert not output.bias.any()
