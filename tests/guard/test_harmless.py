"""A guarded training has the bits of an unguarded one, and the guard's own troubles never reach it."""

import gc
import threading
import tracemalloc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.faulty_operators import Once, planted
from benchmarks.in_process_guard import guarded
from tests.guard.trainings import Applies, Net, Training
from trainprint import TrainprintError
from trainprint.guarding.calls import NO_ROOM


def convolutional():
    layers = [nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.RReLU()]
    return nn.Sequential(*layers, nn.InstanceNorm2d(8, track_running_stats=True), nn.MaxPool2d(2), nn.Dropout(0.2))


def own_generator():
    generator = torch.Generator().manual_seed(1)
    return Net(
        Applies(lambda x: x * torch.rand(x.shape, generator=generator) + torch.empty(64).normal_(generator=generator))
    )


def overlapping(x):
    x = x.clone()
    x[:, ::2].add_(x[:, 1::2].detach())
    return x.add_(x)


def accumulating(x):
    total = torch.ones(64, 64)
    torch.addmm(total, x.detach(), x.detach(), out=total).addmm_(x.detach(), x.detach())
    return x * total.tanh() + x.max() + x.median() + x.masked_fill(x > 0, x.mean())


def selective():
    def policy(context, operator, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE
            if operator is torch.ops.aten.addmm.default
            else CheckpointPolicy.PREFER_RECOMPUTE
        )

    return Net(
        checkpointing={"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, policy)}
    )


def penalised(x):
    (slope,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
    return x + slope


def sparse():
    table = nn.Embedding(64, 64, sparse=True)
    return Net(nn.Sequential(Applies(lambda x: x.argmax(1)), table))


def transformer():
    return nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)


TRAININGS = {
    "batch norm and dropout": partial(Training, convolutional),
    "own generator": partial(Training, own_generator),
    "overlapping views": partial(Training, lambda: Net(Applies(overlapping))),
    "products of elements": partial(Training, lambda: Net(Applies(lambda x: x.cumprod(1) + x[:, :3].prod(1, True)))),
    "products in place": partial(Training, lambda: Net(Applies(accumulating))),
    "second derivative": partial(Training, lambda: Net(Applies(penalised))),
    "vmap": partial(Training, lambda: Net(Applies(torch.vmap(torch.func.grad(lambda row: row.sin().sum()))))),
    "sparse": partial(Training, sparse, optimizer=torch.optim.SGD),
    "lstm": partial(Training, lambda: nn.Sequential(nn.LSTM(32, 8), Applies(lambda pair: pair[0])), shape=(5, 3, 32)),
    "attention in bf16": partial(Training, transformer, torch.bfloat16, shape=(3, 7, 32)),
    "checkpointed batch norm": partial(Training, lambda: Net(nn.BatchNorm1d(64), {"use_reentrant": True})),
    "checkpointed dropout": partial(Training, lambda: Net(nn.Dropout(0.5), {"use_reentrant": False}), torch.bfloat16),
    "selective checkpointing": partial(Training, selective),
    "foreach": partial(Training, optimizer=partial(torch.optim.AdamW, foreach=True)),
    "fused": partial(Training, optimizer=partial(torch.optim.AdamW, fused=True)),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", TRAININGS)
def test_the_bits_stay_and_there_is_no_alarm(name, threads):
    torch.set_num_threads(threads)
    expected, training = TRAININGS[name]().take(3).bits, TRAININGS[name]()
    with guarded(every=1) as result:
        training.take(3)
    assert (training.bits, result.alarms, result.turned_off) == (expected, [], None)
    assert result.coverage.replayed_steps == 3 and result.coverage.operator_share > 0.7


def test_after_a_fault_the_training_still_has_its_own_result():
    def train():
        with planted("addmm", fault := Once(22)):
            fault.arm()
            return Training(lambda: Net(nn.Dropout(0.5))).take(2).bits

    with guarded(every=1) as result:
        actual = train()
    assert result.faults == 1 and actual == train()


def test_a_closure_and_a_training_without_an_optimizer_have_steps():
    training = Training(optimizer=partial(torch.optim.LBFGS, max_iter=3))

    def closure():
        training.optimizer.zero_grad()
        (loss := training.loss()).backward()
        return loss

    with guarded(every=2) as with_closure:
        for _ in range(4):
            training.optimizer.step(closure)
    with guarded(every=2, has_optimizer=False) as by_hand:
        for _ in range(4):
            closure()
    for result in (with_closure, by_hand):
        assert (result.coverage.steps, result.coverage.replayed_steps, result.alarms) == (4, 2, [])


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_code_stays_compiled(whole_step):
    def train():
        torch._dynamo.reset()
        runs, counter, training = [], CompileCounter(), Training()

        def backend(graph, inputs):
            counter(graph, inputs)
            return lambda *args: runs.append(1) or graph(*args)

        if whole_step:
            step = torch.compile(training.take, backend=backend)
        else:
            training.model.compile(backend=backend)
            step = training.take
        for _ in range(5):
            step()
        return training.bits, counter.frame_count, len(runs)

    with guarded(every=2) as result:
        bits, compilations, runs = train()
    with guarded(every=1000):
        assert (compilations, runs) == train()[1:]
    assert bits == train()[0] and runs >= 5
    assert (result.coverage.replayed_steps, result.alarms, result.turned_off) == (2, [], None)


def test_a_users_mode_around_a_step_ends_with_its_block():
    training = Training()
    with guarded(every=2) as result:
        for _ in range(4):
            with FlopCounterMode(display=False) as counter:
                training.take()
        counted = counter.get_total_flops()
        training.take()
    assert counter.get_total_flops() == counted and result.coverage.replayed_steps == 2


def test_the_trainings_own_error_passes_through():
    with guarded(every=1) as result, pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert result.turned_off is None


@pytest.mark.parametrize(
    "broken",
    ["calls.digests_of", "checked_step.Replay.check", "guard.NonfiniteWatch.see_step", "reporter.GuardReport.save"],
)
def test_an_error_of_its_own_turns_the_guard_off_aloud(broken, monkeypatch, capsys):
    expected, training = Training().take(3).bits, Training()
    monkeypatch.setattr(f"trainprint.guarding.{broken}", lambda *_: 1 / 0)
    with guarded(every=1) as result:
        training.take(3)
    assert training.bits == expected and not result.has_checked
    assert "the guard is off from step" in (said := capsys.readouterr().err) and said.count("ZeroDivisionError") == 1


def test_it_backs_off_where_memory_is_short(monkeypatch):
    expected, training = Training().take(2).bits, Training()
    monkeypatch.setattr("trainprint.guarding.calls._SMALL_BYTES", 0)
    monkeypatch.setattr("trainprint.guarding.calls.free_host_memory", lambda: 20_000)
    with guarded(every=1) as result:
        training.take(2)
    assert training.bits == expected and result.has_checked and "aten.mm.default" in result.coverage.left_out[NO_ROOM]


def test_a_replay_that_runs_out_of_memory_is_left_out():
    calls = []

    def second_call_fails(_):
        calls.append(1)
        if len(calls) == 2:
            torch.empty(1 << 60, dtype=torch.uint8)

    training = Training()
    with planted("gelu", second_call_fails), guarded(every=1) as result:
        training.take()
    assert result.has_checked and result.coverage.left_out == {NO_ROOM: {"aten.gelu.default": 1}}


def test_it_holds_no_tensor_and_does_not_grow():
    training, outputs = Training(partial(Net, checkpointing={"use_reentrant": False})), []
    training.model.middle[1].register_forward_hook(lambda module, args, output: outputs.append(weakref.ref(output)))
    with guarded(every=1):
        gc.disable()
        try:
            training.take(2)
            assert [each for each in outputs if each() is not None] == []
        finally:
            gc.enable()
        tracemalloc.start()
        sizes = [(training.take(4), gc.collect(), tracemalloc.get_traced_memory()[0])[-1] for _ in range(3)]
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 20_000


def test_a_training_in_another_thread_and_data_workers_are_left_unharmed():
    training = Training()
    with guarded(every=1) as result:
        assert len(list(torch.utils.data.DataLoader(torch.randn(8, 2), 2, num_workers=1))) == 4
        (thread := threading.Thread(target=training.take, args=(3,))).start()
        thread.join()
    assert result.coverage.steps == 3 and result.has_checked


def test_stop_ends_before_the_optimizers_step_and_cannot_be_passed_over():
    training = Training()
    with planted("mm", fault := Once(5)), guarded(every=1, on_fault="stop") as result:
        before = training.take(2).bits[:-1]
        fault.arm()
        for _ in range(2):
            with pytest.raises(TrainprintError, match=r"stopped the job.*At step 3"):
                training.take()
    assert training.bits[:-1] == before and result.alarm.last_clean_step == 2
