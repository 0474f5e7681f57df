"""One test for each private name, so that an upgrade of torch or NumPy fails here and not in silence."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from trainprint.digests.layouts import likeness_test
from trainprint.recorder import torch_internals
from trainprint.recorder import torch_internals as internals
from trainprint.recorder.generators import generator_digests
from trainprint.recorder.operator_roles import roles_of
from trainprint.recorder.stats import tensor_stats


def test_a_recomputation_and_its_node_are_told_from_the_forward_pass():
    seen = []

    def forward(value):
        seen.append(internals.graph_task_id() != -1)
        return value.exp()

    output = checkpoint(forward, torch.ones(2, requires_grad=True), use_reentrant=False)
    made = internals.newest_node_number()
    output.register_hook(lambda _: seen.append(internals.running_node_number()))
    output.sum().backward()
    assert seen == [False, made, True]


def test_functorch_is_seen():
    seen = [internals.inside_functorch()]
    torch.vmap(lambda value: seen.append(internals.inside_functorch()) or value)(torch.ones(2))
    assert seen == [False, True]


def test_compiled_code_is_seen_and_a_marked_function_stays_out_of_it():
    graphs, seen = [], []

    @internals.never_compiled(callees=True)
    def marked(value):
        seen.append(bool(internals.compiler_callback()))
        return value.cos()

    def step(value):
        internals.break_graph()
        return value.sin()

    def noting(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compile(marked, backend=noting)(torch.ones(2))
    torch.compile(step, backend=noting)(torch.ones(2))
    assert len(graphs) == 1 and "sin" in graphs[0]
    assert internals.anything_was_compiled() and not internals.compiler_callback()
    assert internals.is_compiled(torch.compile(nn.ReLU(), backend=noting)) and not internals.is_compiled(nn.ReLU())


def test_a_modules_tables_are_live():
    model = nn.Sequential(nn.BatchNorm1d(2))
    norm = internals.children(model)["0"]
    parameters, buffers = internals.own_parameters(norm), internals.own_buffers(norm)
    norm.weight, norm.running_mean = nn.Parameter(torch.ones(2)), torch.ones(2)
    assert parameters["weight"] is norm.weight and buffers["running_mean"] is norm.running_mean


def test_a_loss_gives_up_its_labels():
    logits, labels = torch.randn(3, 4, requires_grad=True), torch.tensor([0, 3, 1])
    (found,) = internals.loss_targets(nn.functional.cross_entropy(logits, labels) / 2)
    assert found.equal(labels)
    assert internals.loss_targets(logits.sum()) == []


def test_writes_views_loaders_and_conversions_can_be_read(monkeypatch):
    whole = torch.empty(4)
    assert (torch_internals.times_written(whole), torch_internals.times_written(whole.zero_())) == (0, 1)
    assert torch_internals.viewed_tensor(whole[:2]) is whole
    loader = torch.utils.data.DataLoader(range(4), batch_size=2)
    next(iterator := iter(loader))
    assert isinstance(iterator, torch_internals.LoaderIterator)
    assert torch_internals.loader_state(iterator) == (loader.dataset, loader.batch_sampler, 1, 0)
    monkeypatch.setattr(torch.nn.Module, torch_internals.CONVERTING_METHOD, lambda *_: "converted")
    assert torch.nn.Linear(1, 1).double() == "converted"


def test_a_backward_pass_knows_the_name_of_its_running_node():
    names, root = [], torch.ones(1, requires_grad=True).sqrt()
    root.grad_fn.register_hook(lambda *_: names.append(torch_internals.running_node_name()))
    root.backward()
    assert (names, torch_internals.running_node_name()) == (["SqrtBackward0"], None)


def test_numpys_generator_digest_follows_its_state_and_nothing_else():
    def digest():
        return generator_digests(torch.device("cpu"))["numpy"]

    np.random.seed(1)
    np.random.rand()
    state, first = np.random.get_state(), digest()
    np.random.rand()
    assert digest() != first
    np.random.set_state(state)
    assert digest() == first


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64])
def test_norms_keep_their_digits_and_count_what_is_not_finite(dtype):
    values = torch.randn(3_000_001, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact = values.to(torch.complex128).norm().item()
    broken = torch.tensor([1, float("inf"), float("nan")]).to(dtype)
    (norm, count), (_, broken_count), integers = tensor_stats([values, broken, torch.arange(3)])
    assert (norm, count, broken_count, integers) == (pytest.approx(exact, rel=1e-5), 0, 2, None)


def test_the_native_likeness_test_tells_all_that_changes_a_digest():
    plain = torch.ones(4, 4, dtype=torch.complex64)
    is_alike = likeness_test(plain)
    others = [plain.T, plain.conj(), torch._neg_view(plain), plain[:2], plain.view(16), plain.view(torch.float64)]
    others += [plain.to("meta"), plain.to_sparse(), nn.Parameter(plain)]
    assert is_alike(plain.clone()) and [each for each in others if is_alike(each)] == []


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_what_fused_attention_leaves_unfilled_is_neither_output_nor_input(kernel):
    forward, backward = (
        getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
        for suffix in ("", "_backward")
    )
    unfilled = {"flash": {6, 7, 8}, "efficient": {2, 3}, "cudnn": {6, 7, 8}}[kernel]
    assert roles_of(forward).undefined_outputs == unfilled
    assert {"philox_seed", "philox_offset"} <= roles_of(backward).unread & set(roles_of(backward).names)


def test_tracing_is_told_from_computing():
    seen = []
    for trace in (torch.jit.trace, lambda function, x: make_fx(function)(x), lambda function, x: function(x)):
        with warnings.catch_warnings(action="ignore"):
            trace(lambda x: seen.append(torch_internals.is_only_tracing()) or x + 1, torch.ones(1))
        seen.append("next")
    assert seen[0] and seen[-4:] == [True, "next", False, "next"]
