import copy
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import trainprint
from tests.scripts import kinds
from trainprint.core.errors import UsageError
from trainprint.recorder.faults import flip_bit
from trainprint.store.store import Store

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


def record_kind(name, store, **options):
    models, optimizers, steps = kinds.begin(name)
    losses = []
    with trainprint.record(models, optimizers, name=name, store=store, **options) as recorder:
        for loss in steps:
            recorder.step(loss)
            losses.append(loss)
    return recorder.run_id, kinds.result(models, losses)


def trace_of(store, run_id):
    return pd.read_parquet(store / "traces" / f"{Store(store).run(run_id).ranks[0].trace}.parquet")


def names(trace, step, kind):
    return list(trace[(trace.step == step) & (trace.kind == kind)].tensor)


def train(store, *, steps=6, first=1, state=None, tamper=None, saved=None, **options):
    """`tamper(step, moment, model, batch)` may spoil it. `saved` receives the state after step 3."""
    torch.manual_seed(0)
    model = kinds.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if state:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if "generator" in state:
            torch.set_rng_state(state["generator"])
    tamper = tamper or (lambda *_: None)
    with trainprint.record(model, optimizer, store=store, first_step=first, **options) as recorder:
        for step in range(first, steps + 1):
            batch = torch.from_numpy(np.random.default_rng(step).random((4, 6), np.float32))
            tamper(step, "input", model, batch)
            loss = model(batch).square().mean()
            loss.backward()
            tamper(step, "gradient", model, batch)
            optimizer.step()
            optimizer.zero_grad()
            tamper(step, "weight", model, batch)
            recorder.step(loss)
            with torch.no_grad():
                model.eval()(batch)
            model.train()
            if step == 3 and saved is not None:
                parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saved.update(copy.deepcopy(parts), generator=torch.get_rng_state())
    return recorder.run_id


@pytest.fixture(scope="module")
def clean(store):
    return train(store)


@pytest.mark.parametrize("name", kinds.KINDS)
def test_recording_repeats_and_changes_neither_bits_nor_graphs(name, store):
    first, result = record_kind(name, store)
    second, _ = record_kind(name, store)
    assert result == kinds.train(name)
    assert trainprint.compare(first, second, store=store).equal
    run, trace = Store(store).run(first), trace_of(store, first)
    assert (run.status, run.last_step, run.nonfinite) == ("complete", kinds.STEPS, False)
    for kind in ("loss", "gradient", "weight"):
        assert all(names(trace, step, kind) for step in range(1, kinds.STEPS + 1)), kind
    assert any("torch.compile" in note for note in run.notes) == name.startswith("compiled")
    assert bool(kinds.GRAPHS) == name.startswith("compiled")


def test_a_step_holds_each_kind_in_order_under_the_models_names(store):
    trace = trace_of(store, record_kind("tied_frozen_unused_and_in_place", store)[0])
    assert list(trace[trace.step == 0].kind.unique()) == ["weight", "buffer"]
    order = ["input", "activation", "loss", "gradient", "weight", "buffer", "optimizer"]
    assert list(trace[trace.step == 2].kind.unique()) == order
    assert names(trace, 2, "activation") == ["twice", "relu", "twice", "tied", "frozen", "norm"]
    assert names(trace, 2, "gradient") == ["norm.bias", "norm.weight", "tied.bias", "twice.bias", "twice.weight"]
    assert {"frozen.weight", "unused.weight"} < set(names(trace, 2, "weight"))
    assert "twice.weight.exp_avg" in names(trace, 2, "optimizer")
    assert trace[trace.step == 2].norm.isna().all()
    assert trace[(trace.step == 3) & (trace.kind == "weight")].norm.gt(0).all()


def test_nested_inputs_and_outputs_and_attention_are_named(store):
    trace = trace_of(store, record_kind("nested_outputs", store)[0])
    assert names(trace, 1, "input") == ["features[values]"]
    assert names(trace, 1, "activation") == ["lstm", "lstm[1][0]", "lstm[1][1]", "attention", "attention[1]"]


def test_an_activation_is_digested_before_it_is_overwritten(store):
    model, batch = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True)), torch.randn(4, 6)
    with trainprint.record(model, store=store) as recorder:
        model(batch)
        recorder.step()
    trace = trace_of(store, recorder.run_id)
    assert trace[trace.kind == "activation"].digest.iloc[0] == trainprint.digest(model[0](batch)).value


@pytest.mark.parametrize("name", list(kinds.CHECKPOINTING)[1:])
def test_checkpointing_compares_with_none(name, store):
    assert trainprint.compare(record_kind("no_checkpointing", store)[0], record_kind(name, store)[0], store=store).equal


@settings(max_examples=25)
@given(
    st.integers(1, 6),
    st.sampled_from(["input", "gradient", "weight"]),
    st.integers(0, 3),
    st.integers(0, 5),
    st.integers(0, 31),
)
def test_a_flip_is_placed_to_step_tensor_element_and_bit(store, clean, step, kind, row, column, bit):
    def tamper(now, moment, model, batch):
        if (now, moment) == (step, kind):
            target = {"input": batch, "gradient": model[0].weight.grad, "weight": model[0].weight}[kind]
            flip_bit(target, [row, column], bit)

    result = trainprint.compare(clean, train(store, tamper=tamper), store=store)
    found = result.divergence
    assert not result.equal
    assert (found.step, found.kind, found.index, found.bit) == (step, kind, [row, column], bit)
    assert found.tensor == ("0" if kind == "input" else "0.weight")
    assert ("the batch differs before the model sees it" in result.reason) == (kind == "input")
    assert [each.step for each in result.spread] == list(range(step, 7))


def test_a_resumed_run_lines_up_and_a_forgotten_generator_is_named(store):
    state = {}
    unbroken = train(store, saved=state)
    assert trainprint.compare(unbroken, train(store, first=4, state=state), store=store).equal
    del state["generator"]
    result = trainprint.compare(unbroken, train(store, first=4, state=state), store=store)
    assert (result.equal, result.divergence.step, result.divergence.tensor) == (False, 4, "2")
    assert "weights agree, but the generator state does not (torch)" in result.reason


def test_an_idle_generator_is_no_difference_and_no_excuse(store, clean):
    np.random.seed(12345)
    assert trainprint.compare(clean, train(store), store=store).equal
    faulty = train(store, tamper=lambda step, at, model, _: at == "weight" and flip_bit(model[3].bias, [0], 1))
    assert trainprint.compare(clean, faulty, store=store).origin == "computation"


def test_an_exception_keeps_the_steps_so_far_and_equals_nothing(store, clean):
    def fail(step, moment, *_):
        if (step, moment) == (4, "gradient"):
            raise OSError("disk on fire")

    with pytest.raises(OSError, match="disk on fire"):
        train(store, tamper=fail, name="broken")
    run = Store(store).find_run("broken@latest")
    assert (run.status, run.last_step, len(run.losses)) == ("incomplete", 3, 3)
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
    for other in (clean, run.run):
        result = trainprint.compare(other, run.run, store=store)
        assert (result.equal, result.divergence) == (False, None)
        assert "disk on fire" in result.reason


def test_empty_and_shorter_traces_equal_nothing(store, clean):
    empty = train(store, steps=0)
    assert not trainprint.compare(empty, empty, store=store).equal
    assert not trainprint.compare(clean, empty, store=store).equal
    shorter = trainprint.compare(clean, train(store, steps=5), store=store)
    assert (shorter.equal, shorter.divergence) == (False, None)


def test_a_module_that_only_one_run_calls_is_a_difference(store, clean):
    extra = train(store, tamper=lambda step, at, model, batch: (step, at) == (2, "input") and model[1](batch))
    for pair in ((clean, extra), (extra, clean)):
        result = trainprint.compare(*pair, store=store)
        assert (result.equal, result.origin, result.divergence.step) == (False, "structure", 2)


def test_thinned_recording_keeps_its_steps_its_kinds_and_the_last_state(store, clean):
    thin = train(store, every=4, kinds=["loss", "weight"])
    trace = trace_of(store, thin)
    assert sorted(set(trace.step)) == [0, 4, 6]
    assert set(trace.kind) == {"loss", "weight"}
    assert len(Store(store).run(thin).losses) == 6
    assert trainprint.compare(clean, thin, store=store).equal

    def late(step, at, model, _):
        if (step, at) == (6, "weight"):
            flip_bit(model[3].bias, [1], 0)

    assert (
        trainprint.compare(
            thin, train(store, every=4, kinds=["loss", "weight"], tamper=late), store=store
        ).divergence.step
        == 6
    )
    assert not trainprint.compare(thin, train(store, kinds=["gradient"]), store=store).equal


@pytest.mark.parametrize("options", [{}, {"kinds": ["gradient"]}, {"every": 4}])
def test_identical_nans_are_equal_and_reported(store, options):
    def poison(step, at, model, _):
        if (step, at) == (6, "weight"):
            model[0].weight.data[0, 0] = math.nan

    result = trainprint.compare(*(train(store, tamper=poison, **options) for _ in range(2)), store=store)
    assert result.equal and result.nonfinite


def test_without_the_inputs_no_computation_is_blamed(store):
    def other_batch(step, at, model, batch):
        batch += at == "input"

    runs = [train(store, kinds=["weight"], tamper=tamper) for tamper in (None, other_batch)]
    assert trainprint.compare(*runs, store=store).origin == "unrecorded"


def test_memory_does_not_grow_with_the_steps(store):
    model, batch = nn.Linear(2, 2), torch.ones(2)
    sizes = []
    with trainprint.record(model, store=store) as recorder:
        tracemalloc.start()
        for step in range(1200):
            recorder.step(model(batch).sum())
            if step in (200, 1199):
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000
    assert Store(store).run(recorder.run_id).last_step == 1200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": ["weights"]}, "Did you mean 'weight'"),
        ({"every": 0}, "every must be"),
        ({"kinds": []}, "at least one"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        trainprint.record(nn.Linear(1, 1), **options)


def test_recording_and_comparing_load_no_heavy_library(tmp_path):
    program = """
import sys, torch, trainprint
model = torch.nn.Linear(2, 2)
for _ in range(2):
    with trainprint.record(model) as recorder:
        recorder.step(model(torch.randn(2)).sum())
    first = globals().get("first", recorder.run_id)
assert trainprint.compare(first, "latest").divergence.kind == "input"
print(sorted({"prefect", "hydra", "great_expectations", "transformers", "matplotlib"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
