import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprint.metrics.summary import summarize_times


def test_statistics_of_known_times():
    assert summarize_times(range(1000, -1, -1), "step") == {
        "step_mean_ms": 500,
        "step_variance": 83500,
        "step_max_ms": 1000,
        "step_p50_ms": 500,
        "step_p90_ms": 900,
        "step_p95_ms": 950,
        "step_p99_ms": 990,
        "step_p99_9_ms": 999,
    }


def test_no_samples_give_the_same_names_with_none():
    assert summarize_times([], "step") == dict.fromkeys(summarize_times([1.0], "step"))


@given(st.lists(st.floats(1e-3, 1e6), min_size=1))
def test_statistics_agree_with_numpy(times):
    summary = summarize_times(times, "t")
    assert summary["t_variance"] == pytest.approx(np.var(times), rel=1e-6, abs=1e-6)
    assert summary["t_p50_ms"] == np.percentile(times, 50, method="nearest")
    assert summary["t_p50_ms"] <= summary["t_p90_ms"] <= summary["t_p99_9_ms"] <= summary["t_max_ms"] == max(times)
