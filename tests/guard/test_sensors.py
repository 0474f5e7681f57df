"""Faults in torch's own kernels are caught, and software that varies by design is never `corrupt`."""

import random
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.faulty_operators import NowAndThen, Once, Stuck, bits, planted
from benchmarks.in_process_guard import guarded
from tests.guard.trainings import Applies, Net, Training
from trainprint.guarding.checked_step import CheckedStep
from trainprint.guarding.repeatability import CUSTOM, RACY

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
CHECKPOINTING = pytest.mark.parametrize("reentrant", [False, True])


@DTYPES
@pytest.mark.parametrize("bit", [0, 14])
@pytest.mark.parametrize(
    ("operator", "phase", "module"),
    [
        ("addmm", "forward", "first"),
        ("native_layer_norm", "forward", "middle.0"),
        ("mm", "backward", "last"),
        ("gelu_backward", "backward", "middle.2"),
        ("addcdiv_", "optimizer", None),
    ],
)
def test_one_flip_on_a_checked_step_is_placed(dtype, bit, operator, phase, module):
    training = Training(dtype=dtype)
    with planted(operator, fault := Once(bit)), guarded(every=2) as result:
        training.take(3)
        fault.arm()
        training.take(3)
    alarm, found = result.alarm, result.alarm.operator
    assert (alarm.verdict, alarm.place.step, alarm.place.bit, alarm.last_clean_step) == ("corrupt", 4, bit, 2)
    assert (found.name, found.phase, found.module) == (f"aten.{operator}.default", phase, module)
    assert (found.difference.differing, result.faults) == (1, 1)
    assert "trainings.py:" in found.source and "The training used an odd result" in alarm.reason


def test_a_flip_in_the_replay_is_a_fault_too():
    training = Training()
    for calls_to_pass, operator in ((1, "addmm"), (1, "gelu")):
        with planted(operator, fault := Once(3)), guarded(every=1) as result:
            fault.arm(calls_to_pass)
            training.take()
        assert result.alarm.verdict == "corrupt" and "an odd result" not in result.alarm.reason


def test_a_flip_between_checked_steps_is_not_seen_and_the_coverage_says_how_likely_that_is():
    training = Training()
    with planted("addmm", fault := Once(3)), guarded(every=5) as result:
        fault.arm()
        training.take(10)
    coverage = result.coverage
    assert (fault.strikes, result.alarm, coverage.step_share, coverage.operator_share) == (1, None, 0.2, 1)
    assert coverage.detectable_faults_per_step == pytest.approx(1.5, abs=0.01)


@DTYPES
@pytest.mark.parametrize("share", [0.05, 0.5, 1])
@pytest.mark.parametrize("operator", ["mm", "gelu"])
def test_flips_now_and_then_are_corrupt(dtype, share, operator):
    training = Training(dtype=dtype)
    with planted(operator, fault := NowAndThen(0, share)), guarded(every=1) as result:
        while not fault.strikes:
            training.take()
    assert result.alarm.verdict == "corrupt" and result.alarm.place.step == result.coverage.steps


@DTYPES
@pytest.mark.parametrize("bit", [0, 6, 8])
@pytest.mark.parametrize("places", Stuck.PLACES)
def test_a_stuck_bit_is_caught_by_rolling(dtype, bit, places):
    training = Training(dtype=dtype)
    with planted("mm", Stuck(bit, places)), guarded(every=1) as result:
        training.take(2)
    assert result.alarm.verdict == "corrupt" and "depends on its place" in result.alarm.reason


@settings(max_examples=40)
@given(
    sizes=st.tuples(*[st.integers(1, 70)] * 3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    batch=st.sampled_from([(), (3,)]),
    transposed=st.tuples(st.booleans(), st.booleans()),
    bias=st.sampled_from([None, "row", "whole"]),
    scale=st.sampled_from([1e-20, 1, 200]),
)
def test_no_shape_of_product_is_a_false_alarm(sizes, dtype, batch, transposed, bias, scale):
    rows, terms, columns = sizes
    torch.manual_seed(0)
    left, right = (
        (torch.randn(*batch, b, a).mT if is_transposed else torch.randn(*batch, a, b)).mul(scale).to(dtype)
        for (a, b), is_transposed in zip([(rows, terms), (terms, columns)], transposed, strict=True)
    )
    with guarded(every=1) as result:
        if bias:
            added = torch.randn((columns,) if bias == "row" else (*batch, rows, columns)).to(dtype)
            (torch.baddbmm if batch else torch.addmm)(added, left, right, alpha=0.3, beta=2)
        else:
            torch.matmul(left, right, out=left.new_empty(*batch, rows, columns))
    assert (result.alarm, result.turned_off, result.coverage.operator_share) == (None, None, 1)


def sum_by_place(keys, left, right):
    """A sound kernel whose order of summation depends on the row, as with stream-K on a GPU."""
    terms = left[:, :, None] * right
    terms[::2] = terms[::2].flip(1)
    return sum(terms.unbind(1))


@pytest.mark.filterwarnings("ignore:.*Overriding a previously")
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_kernel_that_sums_by_place_is_told_from_a_stuck_bit(is_stuck):
    def kernel(*arguments):
        result = sum_by_place(*arguments)
        if is_stuck:
            Stuck(0, "rows")(result)
        return result

    training = Training()
    with torch.library._scoped_library("aten", "IMPL") as library, guarded(every=1) as result:
        library.impl("mm", kernel, "CPU", with_keyset=True)
        training.take()
    assert (result.alarm and result.alarm.verdict) == ("corrupt" if is_stuck else None)


def jitter(output):
    """What atomics do: many elements move by a few units of their last place."""
    bits(output).add_(
        torch.randint(-2, 3, output.shape, generator=torch.Generator().manual_seed(random.getrandbits(32)))
    )


def test_a_racy_operator_is_listed_and_never_corrupt():
    index = torch.arange(64) % 8
    training = Training(lambda: Net(Applies(lambda x: x.index_add(0, index, x))))
    with planted("index_add", jitter), guarded(every=1) as result:
        training.take(2)
    assert result.alarm is None and result.coverage.left_out[RACY] == {"aten.index_add.default": 2}
    assert result.coverage.operator_share < 1


@pytest.mark.parametrize("operator", ["mm", "cumsum"])
def test_an_unknown_race_is_nondeterministic(operator):
    training = Training(lambda: Net(Applies(lambda x: x.cumsum(1))))
    with planted(operator, jitter), guarded(every=1) as result:
        training.take()
    assert [alarm.verdict for alarm in result.alarms] == ["nondeterministic"]
    assert "the hardware is not ruled out" in result.alarm.reason


def test_a_custom_operator_runs_once():
    calls = []

    @torch.library.custom_op("guard_test::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + random.random()

    training = Training(lambda: Net(Applies(lambda x: x + noisy(x.detach()))))
    with guarded(every=1) as result:
        training.take(2)
    assert (len(calls), result.alarm, list(result.coverage.left_out[CUSTOM])) == (2, None, ["guard_test.noisy.default"])


def test_inputs_that_somebody_overwrites_meanwhile_blame_nobody():
    x, calls = torch.randn(300), []
    with (
        planted("sigmoid", lambda _: calls.append(1) or (len(calls) == 1 and x.data.add_(1))),
        guarded(every=1) as result,
    ):
        x.sigmoid()
    assert result.alarm is None and "wrote to their inputs" in "".join(result.coverage.left_out)


@pytest.fixture
def no_replay(monkeypatch):
    """Make each checked step one of the cheap ones, which the budget otherwise puts between the replays."""
    monkeypatch.setattr("trainprint.guarding.guard.CheckedStep.__init__", _without_replay(CheckedStep.__init__))


def _without_replay(initialise):
    return lambda *args, **kwargs: initialise(*args, **kwargs | {"replays": False})


@CHECKPOINTING
@DTYPES
@pytest.mark.parametrize("calls_to_pass", [1, 4])
def test_a_flip_in_either_pass_of_a_checkpoint_is_caught_without_replay(reentrant, dtype, calls_to_pass, no_replay):
    training = Training(partial(Net, checkpointing={"use_reentrant": reentrant}), dtype)
    with planted("addmm", fault := Once(0)), guarded(every=1) as result:
        training.take()
        fault.arm(calls_to_pass)
        training.take()
    assert result.coverage.replayed_operators == 0 < result.coverage.recomputed_operators
    assert (result.alarm.verdict, result.alarm.operator.module, result.alarm.place.step) == ("corrupt", "middle.1", 2)


def test_a_bit_that_flips_in_a_saved_activation_is_caught():
    training, saved = Training(partial(Net, checkpointing={"use_reentrant": False})), []
    training.model.first.register_forward_hook(lambda module, args, output: saved.append(output))
    with guarded(every=1) as result:
        loss = training.loss()
        saved[0].detach().numpy().view("int32")[3, 4] ^= 1 << 20
        loss.backward()
    assert result.alarm.verdict == "corrupt" and "changed in bit 20" in result.alarm.reason


@CHECKPOINTING
def test_a_recomputation_with_other_random_numbers_is_software(reentrant):
    def dropping():
        middle = nn.Sequential(nn.Dropout(0.3), nn.Linear(64, 64), nn.Tanh())
        return Net(middle, {"use_reentrant": reentrant, "preserve_rng_state": False})

    def scaling():
        return Net(Applies(lambda x: (x + torch.tensor(random.random())).tanh()), {"use_reentrant": reentrant})

    for make_model, verdicts in ((dropping, ["nondeterministic"]), (scaling, [])):
        training = Training(make_model)
        with guarded(every=1) as result:
            training.take(3)
        assert [alarm.verdict for alarm in result.alarms] == verdicts
        assert "checkpointing recomputed them from other inputs" in result.coverage.left_out


@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.parametrize("kind", ["loss", "gradient"])
def test_the_first_nan_is_reported_at_its_step(kind, every, monkeypatch):
    monkeypatch.setattr("trainprint.guarding.nonfinite._NEGLIGIBLE_SECONDS", 60)
    training = Training()
    with guarded(every=every) as result:
        training.take(2)
        if kind == "loss":
            training.model.last.register_forward_hook(lambda module, args, output: output / 0)
        else:
            training.model.middle[1].bias.register_hook(lambda gradient: gradient / 0)
        training.take()
        assert (result.alarm.verdict, result.alarm.place.step, result.alarm.place.kind) == ("nonfinite", 3, kind)
        training.take(2)
    assert len(result.alarms) == 1 and (kind == "loss" or "'middle.1.bias'" in result.alarm.reason)


@pytest.mark.parametrize("steps_after", [1, 2])
def test_a_gradient_that_the_budget_left_unread_is_found_in_the_weights(steps_after, monkeypatch):
    monkeypatch.setattr("trainprint.guarding.nonfinite._NEGLIGIBLE_SECONDS", 1e-9)
    training = Training()
    with guarded(every=1000, budget=1e-12) as result:
        training.take(3)
        training.model.middle[1].bias.register_hook(lambda gradient: gradient * torch.nan)
        training.take(steps_after)
    assert result.alarm.reason == "The first NaN or infinity is at step 4 or before, in weight 'middle.1.bias'."


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_under_loss_scaling_is_no_alarm(fused):
    training = Training(dtype=torch.float16, optimizer=partial(torch.optim.AdamW, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    with guarded(every=1) as result:
        for _ in range(3):
            training.optimizer.zero_grad()
            scaler.scale(training.loss()).backward()
            scaler.step(training.optimizer)
            scaler.update()
    assert scaler.get_scale() == 2.0**37 and (result.alarm, result.coverage.replayed_steps) == (None, 3)


@pytest.mark.parametrize(
    ("operator", "fault"), [("addcdiv_", Once(2)), ("bernoulli_.float", Once(23)), ("mm", Stuck(0, "rows"))]
)
def test_the_reproducer_passes_on_a_sound_device_and_fails_on_a_faulty_one(operator, fault, tmp_path):
    training = Training(lambda: Net(nn.Dropout(0.5)))
    with planted(operator, fault), guarded(every=1, folder=tmp_path):
        getattr(fault, "arm", int)()
        training.take()
    (script,) = tmp_path.glob("*/reproduce.py")
    assert subprocess.run([sys.executable, script, "3"]).returncode == 0
    with planted(operator, fault), pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(sys, "argv", [script, "3"])
        getattr(fault, "arm", int)()
        exec(script.read_text(), {"__file__": script})
