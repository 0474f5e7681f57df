"""Computes one problem again and again, and compares every bit of every result with the right answer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from time import perf_counter

import torch

from trainprint.probe.hardware import free_memory
from trainprint.probe.operators import exact_settings
from trainprint.probe.problem import Case, Problem
from trainprint.probe.wrong_answers import WrongAnswer, as_bits, examine

# The host waits for the device only twice in a batch of executions.
_BATCH_SECONDS = 0.02
_MAX_BATCH_BYTES = 1 << 30
_SHARE_OF_FREE_MEMORY = 0.8
_HOST_BYTES_FILLED = 1 << 26
_REPEATS_AFTER_AN_ERROR = 3
_NO_KERNEL = ("No available kernel", "No viable backend", "not implemented for")
# The ranks of one host should not all start on the same core.
_turns = count(os.getpid())


@dataclass
class Trial:
    case: Case
    problem: Problem | None = None
    skipped: str | None = None
    wrong: WrongAnswer | None = None
    executions: int = 0
    wrong_executions: int = 0
    wrong_slices: list[int] = field(default_factory=list)
    """For a collective, the indices along the first axis at which any execution was wrong."""
    computing_seconds: float = 0.0
    comparing_seconds: float = 0.0


def run_trial(case: Case, problem: Problem, device: torch.device, deadline: float) -> Trial:
    """Compute the problem at least once, and until `deadline` on perf_counter's clock unless it comes out wrong."""
    trial = Trial(case, problem)
    try:
        with exact_settings(tf32=case.dtype == "tf32"):
            _Executions(trial, device).run_until(deadline)
    except RuntimeError as error:
        if trial.executions or not any(words in str(error) for words in _NO_KERNEL):
            raise
        trial.skipped = "torch has no kernel for it here"
    return trial


class _Executions:
    def __init__(self, trial: Trial, device: torch.device) -> None:
        assert trial.problem is not None
        self._trial, self._problem, self._device = trial, trial.problem, device
        self._operands = [operand.on(device) for operand in trial.problem.operands]
        self._answer = trial.problem.answer.on(device)
        self._wait()

    def run_until(self, deadline: float) -> None:
        trial, size = self._trial, self._answer.nbytes
        if trial.case.executions:
            if wrong := self._run_batch(trial.case.executions):
                trial.wrong = self._examine(wrong, None)
                trial.wrong_slices = sorted({row for each in wrong for row in _wrong_slices(each)})
            return
        batch = most = max(1, self._bytes_to_fill() // size)
        if not trial.case.fills_memory:
            batch, most = 1, max(1, min(_MAX_BATCH_BYTES // size, most // 4))
        while True:
            began = perf_counter()
            with _on_next_core(self._device) as core:
                if wrong := self._run_batch(batch)[:_REPEATS_AFTER_AN_ERROR]:
                    trial.wrong = self._examine(wrong + self._run_batch(_REPEATS_AFTER_AN_ERROR), core)
                    return
            now = perf_counter()
            if now + (now - began) / 2 > deadline:
                return
            if not trial.case.fills_memory:
                batch = max(1, min(most, int(batch * min(_BATCH_SECONDS, deadline - now) / (now - began))))

    def _bytes_to_fill(self) -> int:
        free = free_memory(self._device)
        return _HOST_BYTES_FILLED if free is None else int(free * _SHARE_OF_FREE_MEMORY)

    def _run_batch(self, size: int) -> list[torch.Tensor]:
        """Return the wrong bits of each execution that has any."""
        trial, problem, began = self._trial, self._problem, perf_counter()
        outputs = [problem.operator(*self._operands, **problem.options) for _ in range(size)]
        self._wait()
        computed = perf_counter()
        differences = [self._take_difference(output) for output in outputs]
        differs = torch.stack([_as_words(each).any() for each in differences]).tolist()
        suspects = [self._without_signs_of_zeros(each) for each, flag in zip(differences, differs, strict=True) if flag]
        wrong = [each for each in suspects if each.any()]
        trial.executions += size
        trial.computing_seconds += computed - began
        trial.comparing_seconds += perf_counter() - computed
        trial.wrong_executions += len(wrong)
        return wrong

    def _take_difference(self, output: torch.Tensor) -> torch.Tensor:
        """Work in place. The memory is used again, and an element that a kernel fails to write must not be right."""
        answer = self._answer
        if (output.shape, output.dtype) != (answer.shape, answer.dtype):
            raise TypeError(
                f"the result is {output.dtype} {list(output.shape)}, not {answer.dtype} {list(answer.shape)}"
            )
        return as_bits(output).bitwise_xor_(as_bits(answer))

    def _without_signs_of_zeros(self, flipped: torch.Tensor) -> torch.Tensor:
        """The sign of a sum that comes to zero depends on the order of its terms."""
        if not self._answer.is_floating_point():
            return flipped
        is_sign_alone = flipped == torch.iinfo(flipped.dtype).min
        return flipped.masked_fill_(is_sign_alone & (self._answer == 0), 0)

    def _examine(self, flipped: list[torch.Tensor], core: int | None) -> WrongAnswer:
        trial, varies = self._trial, any(not torch.equal(each, flipped[0]) for each in flipped[1:])
        was_right = trial.wrong_executions < trial.executions
        wrong = examine(trial.case, self._problem, flipped[0], was_right=was_right, varies=varies)
        where = "" if core is None else f", first on CPU core {core}"
        counts = f"It was wrong in {trial.wrong_executions:,} of {trial.executions:,} executions{where}."
        return replace(wrong, description=f"{wrong.description} {counts}")

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


def _wrong_slices(flipped: torch.Tensor) -> list[int]:
    return flipped.flatten(1).any(1).nonzero().flatten().tolist()


def _as_words(bits: torch.Tensor) -> torch.Tensor:
    """View the memory as the widest integers, which are the quickest to search. The order does not matter."""
    in_memory_order = bits.permute(sorted(range(bits.dim()), key=lambda axis: -bits.stride()[axis])).reshape(-1)
    return in_memory_order if bits.nbytes % 8 else in_memory_order.view(torch.int64)


@contextmanager
def _on_next_core(device: torch.device) -> Iterator[int | None]:
    """A defect of a CPU is usually in one core, so a single thread visits each in turn."""
    if device.type != "cpu" or torch.get_num_threads() > 1 or not hasattr(os, "sched_setaffinity"):
        yield None
        return
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [core := allowed[next(_turns) % len(allowed)]])
    try:
        yield core
    finally:
        os.sched_setaffinity(0, allowed)
