"""What the guard costs on GPT-2 small: a checked step, a step between checks, and a job at the default budget."""

import sys
import tempfile
from functools import partial
from time import perf_counter
from typing import Any

import torch

from benchmarks.in_process_guard import guarded
from benchmarks.ratios import interleaved, ratio
from benchmarks.steps import Steps

CASES: dict[str, dict[str, Any]] = {
    "1 x 128 tokens, fp32": {},
    "4 x 256 tokens, fp32": {"batch_size": 4, "options": {"seq_len": 256}},
}


def checked_step_cost(steps: Steps, rounds: int) -> str:
    def checked() -> None:
        with guarded(every=1) as result:
            steps.take(1)
        assert result.has_checked and not result.alarms

    seconds = interleaved({"bare": partial(steps.take, 1), "checked": checked}, rounds)
    return str(ratio(seconds["checked"], seconds["bare"]))


def whole_job(steps: Steps, checks: int = 3) -> str:
    """Two jobs differ by more than 1% on most machines, so each kind of step is timed within one job.

    A checked step is set against the median step. Between checks, the time inside the guard's hooks is what counts.
    """
    times, checked = [], []
    with guarded() as result:
        while result.coverage.replayed_steps < checks:
            before, began = result.coverage.replayed_steps, perf_counter()
            steps.take(1)
            (checked if result.coverage.replayed_steps > before else times).append(perf_counter() - began)
    typical, count = sorted(times)[len(times) // 2], result.coverage.steps
    excess = sum(each - typical for each in checked) / (typical * count)
    return (
        f"{checks} checks in {count} steps add {excess:.2%}. With the steps between, it counts {result.overhead:.2%}."
    )


def between_checks(steps: Steps) -> str:
    with guarded(every=10**9) as result:
        steps.take(20)
    return f"{result.overhead:.2%}"


def main(*parts: str) -> None:
    """With `long`, the whole job is run at full size too, which takes about an hour."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        print(f"tiny, at the default budget: {whole_job(Steps(folder, 'gpt2-small'), checks=10)}", flush=True)
        for position, (label, changes) in enumerate(CASES.items()):
            steps = Steps(folder, "gpt2-small", size="full", **changes)
            print(f"{label}: a checked step takes {checked_step_cost(steps, 3)} times a bare one", flush=True)
            if position == 0:
                print(f"  Between checks, the guard's hooks take {between_checks(steps)}", flush=True)
            if position == 0 and "long" in parts:
                print(f"  At the default budget, {whole_job(steps)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
