"""The speed test: whether a run is slower than its peers or its baseline, beyond their own noise."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from trainprint.store.records import Run

_DEVIATIONS_PER_MAD = 1.4826


@dataclass(frozen=True)
class Pace:
    typical_ms: float
    limit_ms: float
    max_slowdown: float
    source: str
    """Whose timings these are, in words."""

    def is_exceeded_by(self, run: Run) -> bool:
        """Three steps in four must be over the limit, so that a burst of other work on the node decides nothing."""
        times = sorted(run.timed_steps)
        return bool(times) and times[len(times) // 4] > self.limit_ms


def pace_of(runs: Sequence[Run], max_slowdown: float, source: str) -> Pace:
    """Allow for three robust deviations between the runs, and two within them."""
    medians = [step_time(run) for run in runs]
    within = statistics.median(_median_deviation(run.timed_steps) for run in runs)
    noise = _DEVIATIONS_PER_MAD * (3 * _median_deviation(medians) + 2 * within)
    typical = statistics.median(medians)
    return Pace(typical, typical * (1 + max_slowdown) + noise, max_slowdown, source)


def step_time(run: Run) -> float:
    return statistics.median(run.timed_steps)


def _median_deviation(values: Sequence[float]) -> float:
    median = statistics.median(values)
    return statistics.median(abs(value - median) for value in values)
