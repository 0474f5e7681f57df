import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprint.superbench.rules import Pattern, SummaryRule
from trainprint.superbench.summary import summarize
from trainprint.superbench.table import TableBuilder


@given(st.lists(st.floats(-1e6, 1e6), min_size=2), st.integers(1, 99))
def test_statistics_agree_with_numpy(values, percent):
    builder = TableBuilder()
    for number, value in enumerate([*values, None]):
        builder.add(str(number), ["a/t"], [value], source="test", place="test")
    statistics = ["mean", "min", "max", "std", "count", f"p{percent}"]
    figures = summarize(builder.build(), [SummaryRule("r", "", "C", [Pattern("a/t", "")], statistics, False)], 0, [])
    expected = [np.mean(values), min(values), max(values), np.std(values, ddof=1), len(values)]
    assert [each.value for each in figures["C"]] == pytest.approx([*expected, np.percentile(values, percent)], abs=1e-6)


def test_shared_categories_rankless_names_and_fingerprints(result):
    rules = {
        "first": {"statistics": "std", "metrics": "a:tag/", "aggregate": True, "categories": "C"},
        "second": {"statistics": "max", "metrics": "a/", "categories": "C"},
    }
    done = result("summary", {"n": {"a:tag/t": 1, "a:tag/u": 2, "a/deterministic_loss": 4.591975371042888}}, rules)
    assert done.text.splitlines()[3:] == [
        "| a/deterministic_loss | max | 4.591975371042888 |",
        "| a:tag/t | std | nan |",
        "| a:tag/u | std | nan |",
        "",
    ]
