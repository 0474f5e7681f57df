"""Plants faults in torch's own product operators, and scores the probe and gpu-burn's method on each.

python -m benchmarks.probe_faults
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainprint.probe.cases import cases_for
from trainprint.probe.hardware import why_not_a_fault
from trainprint.probe.rounds import run_round
from trainprint.probe.wrong_answers import Kind, as_bits

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten._scaled_mm.default)
DEFAULT_SECONDS = 8
LANES = 32
Change = Callable[[torch.Tensor], None]


@dataclass(frozen=True)
class Fault:
    family: str
    dtype: torch.dtype
    change: Change
    """It alters a product's result in place, or else a copy of its first operand."""
    is_in_operand: bool = False
    is_rare: bool = False


class FaultyProducts(TorchDispatchMode):
    """It lies beneath everything in Python, autograd included, and neither checker is told of it."""

    def __init__(self, fault: Fault) -> None:
        super().__init__()
        self._fault = fault

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        fault = self._fault
        is_struck = operator in PRODUCTS and args[0].dtype == fault.dtype
        if is_struck and fault.is_in_operand:
            fault.change(operand := args[0].clone())
            args = (operand, *args[1:])
        result = operator(*args, **(kwargs or {}))
        if is_struck and not fault.is_in_operand:
            fault.change(result)
        return result


def mask(tensor: torch.Tensor, bit: int) -> int:
    return -(1 << bit) if bit == 8 * tensor.itemsize - 1 else 1 << bit


def stuck(bit: int, value: int, lane: int | None = None) -> Change:
    def change(tensor):
        bits = as_bits(tensor)[..., slice(None) if lane is None else slice(lane, None, LANES)]
        bits.bitwise_or_(mask(tensor, bit)) if value else bits.bitwise_and_(~mask(tensor, bit))

    return change


def rare(bit: int, rate: float, random: np.random.Generator) -> Change:
    def change(tensor):
        for _ in range(random.poisson(rate * tensor.numel())):
            as_bits(tensor)[tuple(map(int, random.integers(tensor.shape)))] ^= mask(tensor, bit)

    return change


def in_range(bit: int, exponent: int) -> Change:
    def change(tensor):
        is_struck = (tensor.abs() >= 2.0**exponent) & (tensor.abs() < 2.0 ** (exponent + 1))
        as_bits(tensor)[is_struck] ^= mask(tensor, bit)

    return change


def faults(random: np.random.Generator) -> Iterator[Fault]:
    for dtype in DTYPES:
        width = 8 * dtype.itemsize
        for bit, value in ((bit, value) for bit in range(width) for value in (0, 1)):
            yield Fault("a stuck bit in every result", dtype, stuck(bit, value))
            yield Fault("a stuck bit in one lane of 32", dtype, stuck(bit, value, int(random.integers(LANES))))
            yield Fault("a stuck bit in an operand", dtype, stuck(bit, value), is_in_operand=True)
        for exponent in range(-14, 15) if dtype is torch.float16 else range(-20, 21):
            yield Fault("a flip in one binade of results", dtype, in_range(int(random.integers(width)), exponent))
        for bit in range(0, width, 4):
            yield Fault("a flip in one result in a million", dtype, rare(bit, 1e-6, random), is_rare=True)
    for bit, value in ((bit, value) for bit in range(8) for value in (0, 1)):
        yield Fault("a stuck bit in an operand", torch.float8_e4m3fn, stuck(bit, value), is_in_operand=True)


def probe_verdict(seed: int, seconds: float) -> str:
    verdict = "missed"
    for trial in run_round(cases_for(CPU), [seed], CPU, seconds):
        if trial.wrong and trial.wrong.kind is not Kind.INEXACT:
            if why_not_a_fault(trial.wrong.kind, trial.case, CPU) is None:
                return "corrupt"
            verdict = "inconclusive"
    return verdict


def gpu_burn_catches(dtype: torch.dtype, seconds: float) -> bool:
    """Multiply the same two random matrices again and again, and compare each result with the first, within 1e-3.

    gpu-burn has only fp32 and fp64. Here its method is given the faulty format, and all of the time for that alone.
    """
    a, b = ((torch.rand(shape) * 10).to(dtype) for shape in [(256, 2048), (256, 2048)])
    one, deadline = torch.ones(()), perf_counter() + seconds

    def multiply() -> torch.Tensor:
        return (torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32) if dtype.itemsize == 1 else a @ b.T).float()

    first = multiply()
    while not ((multiply() - first).abs() > 1e-3).any():
        if perf_counter() > deadline:
            return False
    return True


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    scores: dict[str, Counter[str]] = defaultdict(Counter)
    for seed, fault in enumerate(faults(np.random.default_rng(0))):
        # A steady fault shows at once or never.
        seconds = DEFAULT_SECONDS if fault.is_rare else 0
        with FaultyProducts(fault):
            verdict, burnt = probe_verdict(seed, seconds), gpu_burn_catches(fault.dtype, seconds)
        scores[fault.family].update({"faults": 1, verdict: 1, "gpu-burn": int(burnt)})
        if verdict != "corrupt":
            details = [cell.cell_contents for cell in fault.change.__closure__ if isinstance(cell.cell_contents, int)]
            print(f"{verdict}: {fault.family}, {fault.dtype}, {details}", flush=True)
    columns = ("faults", "corrupt", "inconclusive", "missed", "gpu-burn")
    print(f"{'':36}", *(f"{name:>12}" for name in columns))
    for family, counts in scores.items():
        print(f"{family:36}", *(f"{counts[name]:12}" for name in columns))


if __name__ == "__main__":
    main()
