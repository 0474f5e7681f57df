import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.workloads.harness import Training, build_workload
from trainprint.workloads.ctr import area_under_curve
from trainprint.workloads.lazy_adam import LazyAdam


def test_it_learns_the_sample():
    training = Training("ctr", "fp32", "batch_size=64", steps=8)
    training.record()
    assert training.gradients["embedding.weight"].is_sparse
    assert training.epochs[-1]["eval_auc"] > 0.75


def test_a_batch_pads_absent_slots_and_wraps_large_ids(tmp_path):
    path = tmp_path / "clicks.txt"
    path.write_text("click:1 a:3 a:10 b:9\nclick:0 b:4\n")
    workload, dataset = build_workload("ctr", train=path, sparse_slots=["a", "b"], dense_slots=[], num_embeddings=10)
    batch = dataset.train.take(torch.tensor([1, 0]))
    assert batch.inputs["ids"].tolist() == [[[0, 0], [4, 0]], [[3, 1], [9, 0]]]
    assert batch.target.tolist() == [0, 1]
    assert dataset.evaluation is None
    assert workload.build_model(dataset)(**batch.inputs).shape == (2, 2)


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=20)] * 2)
def test_auc_is_the_share_of_rightly_ordered_pairs(clicks, misses):
    pairs = [(click > miss) + (click == miss) / 2 for click in clicks for miss in misses]
    target = torch.tensor([1] * len(clicks) + [0] * len(misses))
    assert area_under_curve(torch.tensor(clicks + misses).float(), target) == pytest.approx(sum(pairs) / len(pairs))


def test_one_class_has_no_auc():
    assert build_workload("ctr")[0].score(torch.tensor([[0.0, 1.0]]), torch.tensor([1])) == {"accuracy": 1.0}


@pytest.mark.parametrize(("sparse", "reference"), [(False, torch.optim.Adam), (True, torch.optim.SparseAdam)])
def test_lazy_adam_agrees_with_torch(sparse, reference):
    tables = []
    for optimizer_class in (LazyAdam, reference):
        torch.manual_seed(0)
        table = torch.nn.Embedding(6, 3, sparse=sparse)
        optimizer = optimizer_class(table.parameters(), lr=0.1)
        for ids in ([0, 1, 1], [2], [1, 4]):
            optimizer.zero_grad()
            table(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
        tables.append(table.weight)
    torch.testing.assert_close(*tables)
