"""Computes statistics of step times, without importing torch."""

import statistics
from collections.abc import Sequence

_PERCENTILES = {"p50": 500, "p90": 900, "p95": 950, "p99": 990, "p99_9": 999}


def summarize_times(milliseconds: Sequence[float], prefix: str) -> dict[str, float | None]:
    """Return the mean, population variance (ms^2), maximum and percentiles. Each is None if there are no samples.

    A percentile is the nearest sample, as in SuperBench, so it is a time that some step really took.
    """
    names = [f"{prefix}_{name}" for name in ("mean_ms", "variance", "max_ms", *(f"{p}_ms" for p in _PERCENTILES))]
    ordered = sorted(map(float, milliseconds))
    if not ordered:
        return dict.fromkeys(names)
    percentiles = [ordered[round((len(ordered) - 1) * per_mille / 1000)] for per_mille in _PERCENTILES.values()]
    values = [statistics.fmean(ordered), statistics.pvariance(ordered), ordered[-1], *percentiles]
    return dict(zip(names, values, strict=True))
