"""A round of the probe: one fresh problem for each case, within a given time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np
import torch

from trainprint.probe.problem import Case, Problem
from trainprint.probe.trial import Trial, run_trial


def draw(case: Case, seed: Sequence[int]) -> Problem:
    """The problem depends on the seed and the case's name alone, so that it can be drawn again."""
    return case.draw(np.random.default_rng([*seed, *case.name.encode()]))


def run_round(cases: Sequence[Case], seed: Sequence[int], device: torch.device, seconds: float) -> Iterator[Trial]:
    """Run every case at least once, however long that takes, and share out what is left of `seconds`."""
    deadline = perf_counter() + seconds
    yield from (Trial(case, skipped=case.unsupported) for case in cases if case.unsupported)
    supported = [case for case in cases if not case.unsupported]
    shares = sum(case.share for case in supported)
    with ThreadPoolExecutor(1) as host:
        # An accelerator must not stand idle while the host works out the next answer.
        ahead = host.map(lambda case: draw(case, seed), supported) if device.type != "cpu" else None
        for case in supported:
            began = perf_counter()
            problem = next(ahead) if ahead else draw(case, seed)
            yield run_trial(case, problem, device, began + (deadline - began) * case.share / shares)
            shares -= case.share
