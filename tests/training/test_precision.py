import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.workloads.harness import CPU, Training, hash_state
from trainprint.core.errors import EvidenceError, UsageError
from trainprint.training.emulation import round_to_tf32
from trainprint.training.precision import build_precision

PRECISIONS = ["fp32", "tf32", "bf16", "fp16", "fp8"]


class OperandTypes(TorchDispatchMode):
    """Entered first, it sees the kernels that an emulation really calls."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm.", "conv", "rnn", "linear")):
            self.seen.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("emulate", [False, True])
def test_each_precision_repeats_to_bits_of_its_own_near_fp32(emulate):
    losses, digests, states = {}, {}, set()
    for name in PRECISIONS * 2:
        training = Training("encoder", name, steps=4, emulate=emulate, dropout=0)
        result = training.record()
        assert losses.setdefault(name, result) == result
        assert digests.setdefault(name, training.digests) == training.digests
        assert result[0] == pytest.approx(losses["fp32"][0], rel=0.1)
        states.add(hash_state(training.model))
        assert 0 <= training.epochs[-1]["eval_accuracy"] <= 1
    assert len(states) == len(PRECISIONS)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, precision) for name in ("lstm", "resnet101", "ctr") for precision in ("tf32", "bf16", "fp16")),
        *((name, "fp8") for name in ("encoder", "bert-large", "gpt2-small", "llama2-7b", "mixtral-8x7b", "ctr")),
    ],
)
def test_an_emulation_calls_only_fp32_kernels_yet_moves_the_bits(name, precision):
    # The loss of a few samples would be too noisy to compare in fp8.
    training, exact = Training(name, precision, "batch_size=16", emulate=True), Training(name, "fp32", "batch_size=16")
    with OperandTypes() as operands:
        losses = training.record()
    assert operands.seen == {torch.float32}
    assert losses == pytest.approx(exact.record(), rel=0.1)
    assert hash_state(training.model) != hash_state(exact.model)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("no_autograd", [torch.no_grad, torch.inference_mode])
def test_tf32_drops_the_low_bits_of_the_factors(no_autograd):
    factor = torch.tensor([[1 + 2**-10 + 2**-12]])
    with no_autograd(), build_precision("tf32", CPU).scope():
        assert torch.nn.functional.linear(factor, factor).item() == (1 + 2**-10) ** 2


@given(st.floats(2**-14, 60_000, width=32), st.sampled_from([1, -1]))
def test_tf32_rounds_as_fp16_does_within_its_range_but_for_ties(magnitude, sign):
    value = torch.tensor(magnitude * sign)
    rounded = round_to_tf32(value)
    assert rounded == rounded.half()
    assert (rounded - value).abs() == (value.half().float() - value).abs()


def test_tf32_keeps_nan_and_infinity():
    values = torch.tensor([0x7FFFFFFF, 0x7F800001, 0x7F800000], dtype=torch.int32).view(torch.float32)
    assert round_to_tf32(values).view(torch.int32).tolist() == values.view(torch.int32).tolist()


def test_the_platform_names_the_emulation():
    paths = [build_precision(name, CPU, emulate=True).platform()["precision_path"] for name in PRECISIONS]
    assert paths == ["native", "emulated tf32", "emulated bf16", "emulated fp16", "emulated fp8 and bf16"]


def test_a_cpu_without_bf16_instructions_emulates(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert build_precision("bf16", CPU).platform() == {"precision_path": "emulated bf16"}


def test_only_fp16_scales_the_loss():
    assert [name for name in PRECISIONS if build_precision(name, CPU).scaler.is_enabled()] == ["fp16"]


def test_fp8_that_dispatches_no_fp8_product_is_no_evidence():
    training = Training("encoder", "bf16")
    training.precision = build_precision("fp8", CPU)
    with pytest.raises(EvidenceError, match="no FP8 product"):
        training.record()


def test_fp8_refuses_a_model_with_no_layer_for_it():
    with pytest.raises(UsageError, match="multiples of 16"):
        Training("lstm", "fp8")


def test_fp8_without_torchao_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(UsageError, match=r"trainprint\[fp8\]"):
        Training("encoder", "fp8")


def test_an_unknown_precision_lists_the_known_ones():
    with pytest.raises(UsageError, match="fp32, tf32, bf16, fp16, fp8"):
        build_precision("fp64", CPU)


@pytest.mark.parametrize(
    ("used", "problem"), [(torch.float16, "computed in torch.float16"), (None, "no layer computed")]
)
def test_a_precision_that_the_kernels_did_not_use_is_never_reported(monkeypatch, used, problem):
    """Autocast is made to choose another dtype, as it does for cuDNN's recurrent layers."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, dtype: autocast(device, used, enabled=used is not None))
    with pytest.raises(EvidenceError, match=f"precision=bf16, but .*{problem}"):
        Training("encoder", "bf16").record()
