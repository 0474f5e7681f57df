"""Faults and inexact algorithms, planted beneath the probe in torch's own operators."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.probe_faults import CPU, Fault, FaultyProducts, gpu_burn_catches, in_range, rare, stuck
from benchmarks.probe_seeds import INSTRUCTION_SETS
from tests.support import ROOT
from trainprint.probe.cases import cases_for
from trainprint.probe.convolutions import Convolution
from trainprint.probe.problem import FP32, Case
from trainprint.probe.rounds import run_round
from trainprint.probe.script import script_for
from trainprint.probe.wrong_answers import Kind

CASES = {case.name: case for case in cases_for(CPU)}
aten = torch.ops.aten


class Replacing(TorchDispatchMode):
    def __init__(self, operator, replacement):
        super().__init__()
        self._operator, self._replacement = operator, replacement

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return (self._replacement if operator is self._operator else operator)(*args, **(kwargs or {}))


def trial_of(name, seconds=0):
    (trial,) = run_round([CASES[name]], [7], CPU, seconds)
    return trial


def wrong_under(change, name="product fp32 square", dtype=torch.float32, seconds=0, **options):
    with FaultyProducts(Fault("", dtype, change, **options)):
        return trial_of(name, seconds).wrong


@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_a_bit_stuck_at_any_position_is_a_steady_fault(name, dtype):
    for bit in range(8 * dtype.itemsize):
        value = bit % 2
        # The long sums of fp16 leave no room for large exponents.
        variants = ("second transposed", "odd sizes")
        wrong = next(
            filter(None, (wrong_under(stuck(bit, value), f"product {name} {each}", dtype) for each in variants))
        )
        assert wrong.kind is Kind.STEADY and f"Only bit {bit} is wrong, and it reads {value}" in wrong.description


def test_a_lane_is_named_and_comparing_with_the_first_result_misses_it():
    wrong = wrong_under(change := stuck(0, 1, lane=5))
    assert wrong.kind is Kind.FOLLOWS_POSITION and "the column is 5 modulo 32" in wrong.description
    with FaultyProducts(Fault("", torch.float32, change)):
        assert not gpu_burn_catches(torch.float32, 0)


def test_one_flip_in_a_million_comes_and_goes():
    wrong = wrong_under(change := rare(0, 1e-6, np.random.default_rng(0)), seconds=30)
    assert (wrong.kind, wrong.bit) == (Kind.COMES_AND_GOES, 0)
    with FaultyProducts(Fault("", torch.float32, change)):
        assert gpu_burn_catches(torch.float32, 30)


def test_a_range_of_values():
    assert wrong_under(in_range(20, 10)).kind is Kind.STEADY
    for exponent in (-14, 14):
        assert wrong_under(in_range(3, exponent), "product fp16 widest range", torch.half).kind is Kind.STEADY


def test_the_error_of_a_multiplier_does_not_cancel_with_the_sum():
    assert wrong_under(stuck(0, 0), "product bf16 second transposed", torch.bfloat16, is_in_operand=True)


def test_an_element_that_is_never_written_is_not_right_from_the_execution_before():
    buffer, calls = torch.empty(256, 256), []

    def forgetful(a, b):
        calls.append(None)
        buffer[len(calls) > 1 :] = (a @ b)[len(calls) > 1 :]
        return buffer if len(calls) <= 2 else a @ b

    with Replacing(aten.mm.default, forgetful):
        assert trial_of("product fp32 square", 30).wrong.kind is Kind.COMES_AND_GOES


def test_either_sign_of_zero_is_right():
    def with_negative_zeros(*args):
        result = aten.convolution.default(*args)
        assert (result == 0).any()
        return result.masked_fill(result == 0, -0.0)

    with Replacing(aten.convolution.default, with_negative_zeros):
        assert trial_of("convolution bf16 forward").wrong is None


def test_a_stuck_bit_of_memory():
    with Replacing(aten.clone.default, lambda pattern: pattern & ~(1 << 40)):
        assert "Only bit 40 is wrong, and it reads 0" in trial_of("memory int64 ones").wrong.description


def by_fft(images, weight, *_):
    size = [side + 2 for side in images.shape[2:]]
    spectra = torch.fft.rfft2(images, size)[:, None] * torch.fft.rfft2(weight.flip(2, 3), size)
    return torch.fft.irfft2(spectra.sum(2), size)[..., 1:-1, 1:-1].contiguous()


def test_a_convolution_by_fft_is_inexact_by_design_but_a_fault_in_one_is_not():
    with Replacing(aten.convolution.default, by_fft):
        assert trial_of("convolution fp32 forward").wrong.kind is Kind.INEXACT
    with Replacing(aten.convolution.default, lambda *args: by_fft(*args).index_fill(3, torch.tensor(2), 1e9)):
        assert trial_of("convolution fp32 forward").wrong.kind is not Kind.INEXACT

    def with_a_stuck_bit(*args):
        stuck(0, 1)(result := aten.convolution.default(*args))
        return result

    with Replacing(aten.convolution.default, with_a_stuck_bit):
        assert trial_of("convolution fp32 forward").wrong.kind is Kind.STEADY


def nudged(places):
    """Return a convolution that is off by a little, and in several bits, at `places()`."""

    def convolution(*args):
        (result := aten.convolution.default(*args))[places()] += 3
        return result

    return convolution


@pytest.mark.parametrize(
    ("places", "kind"),
    [
        (lambda: (0, 1, 2, 3), Kind.FOLLOWS_POSITION),
        (lambda: np.s_[:, 5::8], Kind.FOLLOWS_POSITION),
        (lambda: np.s_[..., 3], Kind.ROUNDING),
        (lambda: torch.randperm(49152).view(6, 32, 16, 16) < 2, Kind.COMES_AND_GOES),
        (lambda: torch.randperm(49152).view(6, 32, 16, 16) < 500, Kind.ROUNDING),
    ],
    ids=["one element", "a lane", "one column", "two elements that move", "many elements that move"],
)
def test_a_small_error_is_not_excused_just_because_a_convolution_may_be_inexact(places, kind):
    with Replacing(aten.convolution.default, nudged(places)):
        assert trial_of("convolution fp32 forward").wrong.kind is kind


@pytest.mark.skipif(not torch._nnpack_available(), reason="this torch has no NNPACK")
def test_the_real_transform_convolution_of_nnpack_is_inexact_by_design():
    case = Case("convolution", "fp32", "", Convolution(FP32, 16, 32, "contiguous").forward, inexact_by="a transform")
    with torch.backends.mkldnn.flags(enabled=False):
        (trial,) = run_round([case], [7], CPU, 0)
    assert trial.wrong.kind is Kind.INEXACT


def in_bf16(a, b):
    return (a.bfloat16().float() @ b.bfloat16().float()).to(a.dtype)


def with_narrow_partial_sums(a, b):
    return sum(x @ y for x, y in zip(a.chunk(4, 1), b.chunk(4), strict=True))


@pytest.mark.parametrize(
    ("dtype", "algorithm"), [("fp32", in_bf16), ("bf16", with_narrow_partial_sums), ("fp16", with_narrow_partial_sums)]
)
def test_a_library_that_rounds_its_products_is_no_fault_and_no_pass(dtype, algorithm):
    products = [case for case in CASES.values() if case.name.startswith(f"product {dtype}")]
    with Replacing(aten.mm.default, algorithm):
        assert {trial.wrong.kind for trial in run_round(products, [7], CPU, 0) if trial.wrong} == {Kind.ROUNDING}


def test_the_script_of_every_case_runs_and_sees_a_fault(capsys):
    for case in {(case.kind, case.dtype): case for case in CASES.values() if not case.unsupported}.values():
        exec(script_for(case, trial_of(case.name).problem, CPU, "It was wrong."), script := {"__name__": "saved"})
        assert script["main"]("cpu", "1") == 0
        if case.name.startswith("product bf16"):
            with FaultyProducts(Fault("", torch.bfloat16, stuck(0, 1))):
                assert script["main"]("cpu", "2") == 1
    assert "2 of 2 executions were wrong" in capsys.readouterr().out


def test_the_script_needs_only_torch(tmp_path):
    trial = trial_of("product fp8 narrow operands")
    (path := tmp_path / "probe.py").write_text(script_for(trial.case, trial.problem, CPU, "It was wrong."))
    assert "trainprint" not in path.read_text() and "numpy" not in path.read_text()
    assert subprocess.run([sys.executable, path, "cpu", "2"], cwd=tmp_path).returncode == 0


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="no x86 vector units")
@pytest.mark.parametrize("name", ["AVX2", "SSE"])
def test_every_case_is_exact_with_the_kernels_of_an_older_cpu(name):
    command = [sys.executable, "-m", "benchmarks.probe_seeds", "1", name]
    done = subprocess.run(command, env=os.environ | INSTRUCTION_SETS[name], cwd=ROOT, capture_output=True, text=True)
    supported = sum(not case.unsupported for case in CASES.values())
    assert f"{supported} problems exact, 0 not" in done.stdout, done.stdout + done.stderr
