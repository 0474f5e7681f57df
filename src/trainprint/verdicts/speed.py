"""Whether a run is slower than its baseline, beyond the baseline's own noise."""

import statistics
from collections.abc import Sequence

from trainprint.store.records import Run

_DEVIATIONS_PER_MAD = 1.4826
_NOISE_DEVIATIONS = 2


def timed_steps(run: Run) -> list[float]:
    warmup = (run.settings or {}).get("warmup", 1)
    return run.step_times_ms[warmup:] or run.step_times_ms


def slowest_allowed(times: Sequence[float], max_slowdown: float) -> float:
    """Medians, so that one stalled step on either side decides nothing."""
    median = statistics.median(times)
    noise = _DEVIATIONS_PER_MAD * statistics.median(abs(time - median) for time in times)
    return median * (1 + max_slowdown) + _NOISE_DEVIATIONS * noise


def is_slow(run: Run, baseline: Run, max_slowdown: float | None) -> bool:
    if max_slowdown is None or not run.step_times_ms:
        return False
    return statistics.median(timed_steps(run)) > slowest_allowed(timed_steps(baseline), max_slowdown)


def slowdown(run: Run, baseline: Run) -> float:
    return statistics.median(timed_steps(run)) / statistics.median(timed_steps(baseline)) - 1
