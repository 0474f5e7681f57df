"""The guard on the device's own kernels, with determinism off, as in a real job."""

import pytest
import torch

from benchmarks.faulty_operators import Once, Stuck, planted
from benchmarks.in_process_guard import guarded
from benchmarks.steps import Steps
from trainprint.digests.tensors import digest

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def steps_of(name, device, folder, precision):
    return Steps(str(folder), name, device=str(device), precision=precision)


@PRECISIONS
@pytest.mark.parametrize("name", ["gpt2-small", "resnet18", "lstm"])
def test_the_guard_raises_no_false_alarm(name, precision, device, tmp_path):
    steps = steps_of(name, device, tmp_path, precision)
    with guarded(every=1) as result:
        steps.take(2)
    assert (result.alarms, result.turned_off) == ([], None)
    assert result.coverage.operator_share > 0.8, result.coverage.left_out


def test_the_guard_changes_no_bit(device, tmp_path, strict):
    def bits(steps):
        steps.take(2)
        return [digest(each) for each in steps.training.model.state_dict().values()]

    expected, steps = (
        bits(steps_of("bert-base", device, tmp_path, "bf16")),
        steps_of("bert-base", device, tmp_path, "bf16"),
    )
    with guarded(every=1) as result:
        assert bits(steps) == expected
    assert result.has_checked and not result.alarms


@PRECISIONS
@pytest.mark.parametrize("is_stuck", [False, True])
def test_the_guard_catches_a_wrong_product(is_stuck, precision, device, tmp_path):
    steps, fault = steps_of("gpt2-small", device, tmp_path, precision), Stuck(0, "columns") if is_stuck else Once(0)
    with planted("mm", fault, device.type), guarded(every=1) as result:
        getattr(fault, "arm", int)()
        steps.take(1)
    assert (result.alarm.verdict, result.alarm.operator.name) == ("corrupt", "aten.mm.default")
    assert torch.device(result.alarm.device.name) == device
