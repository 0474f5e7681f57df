import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprint.superbench.baseline import _rounded_text

EVERYTHING = {"all": {"statistics": "mean", "metrics": "a:*.*/"}}
LOSS = "a/deterministic_loss"
EXACT = {"exact": {"function": "variance", "criteria": "lambda x:x!=0", "metrics": LOSS}}


def column(name, values):
    return {f"n{number}": {name: value} for number, value in enumerate(values)}


@pytest.mark.parametrize("trimming", [None, EXACT])
def test_one_corrupt_node_in_eight_is_the_only_one_rejected(result, trimming):
    healthy = 0.1
    assert np.mean([healthy] * 7) != healthy
    nodes = column(LOSS, [healthy] * 7 + [np.nextafter(healthy, 1)])
    made = result("generate-baseline", nodes, EVERYTHING, trimming=trimming)
    assert made.data == {LOSS: healthy} and "differs from the majority on n7" in made.err
    assert list(result("diagnosis", nodes, EXACT, baseline=made.text).details) == ["n7"]


def test_no_majority_gives_no_baseline_however_often_one_node_ran(result):
    runs = "".join(f'{{"{LOSS}": {value}, "node": "{node}"}}\n' for node, value in ("p1", "p1", "p1", "q2"))
    done = result("generate-baseline", runs, EVERYTHING)
    assert (done.code, done.path) == (2, None)
    assert "1.0 on p; 2.0 on q" in done.err


def test_ranks_share_a_deterministic_key_only_where_they_agree(result):
    values = {f"{LOSS}:0": 1.5, f"{LOSS}:1": 2.5, "a/deterministic_seed:0": 0, "a/deterministic_seed:1": 0}
    done = result("generate-baseline", {"n": values}, {"all": EVERYTHING["all"] | {"aggregate": True}})
    assert done.data == {f"{LOSS}:0": 1.5, f"{LOSS}:1": 2.5, "a/deterministic_seed": 0}


def test_a_tag_does_not_make_a_timing_a_fingerprint(result):
    name = "a:deterministic/step_time"
    assert result("generate-baseline", column(name, [1, 1.25]), EVERYTHING).data == {name: 1.125}


def test_regex_pooling_keeps_full_names_and_rules_may_overlap(result):
    pooled = {"statistics": "mean", "metrics": "a/", "aggregate": r"a/p(\d+)_q(\d+)"}
    values = {"a/p10_q11": 1, "a/p12_q13": 2, "a/t:0": 5, "a/t:1": 7, "a/u": 1.3e-5, "a/none": None}
    done = result("generate-baseline", {"n": values}, {"first": pooled | {"aggregate": True}, "second": pooled})
    assert done.data == {"a/p10_q11": 1.5, "a/p12_q13": 1.5, "a/t": 6, "a/u": 1.3e-5}
    assert "a/none has no finite value" in done.err


def test_earlier_values_stand_unless_they_are_minus_one(result):
    nodes = {"n": {"a/kept": 5, "a/redone": 5}}
    done = result("generate-baseline", nodes, EVERYTHING, baseline={"a/kept": 1.2345, "a/redone": -1, "b/t": "1e-05"})
    assert done.data == {"a/kept": 1.2345, "a/redone": 5, "b/t": 1e-5}
    assert "is kept for a/kept" in done.err


def test_fix_threshold_takes_every_kind_of_rule(result):
    nodes = {f"n{n}": {"a/return_code": 4 * (n == 0), "a/t:0": t, "a/u": 1} for n, t in enumerate([99, 10, 12, 2])}
    trimming = {
        "failed": {"function": "failure_check", "criteria": "lambda x:x>0", "metrics": "a/return_code"},
        "kept": {"store": True, "metrics": "a/t"},
        "high": {"function": "value", "criteria": "lambda x:x>50", "metrics": r"a/t:\d"},
        "low": {"function": "variance", "criteria": "lambda x:x<-0.5", "metrics": "a/t"},
        "all": {"function": "value", "criteria": "lambda x:x>0", "metrics": "a/t"},
        "multi": {"function": "multi_rules", "criteria": 'lambda label:len(label["kept"])>1'},
    }
    done = result("generate-baseline", nodes, {"all": EVERYTHING["all"] | {"aggregate": True}}, trimming=trimming)
    assert done.data == {"a/return_code": 0, "a/t": 11}


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(0, 4))
def test_rounding_never_moves_a_baseline_by_more_than_half_a_per_cent(value, digits):
    assert float(_rounded_text(value, digits)) == pytest.approx(value, rel=0.005, abs=0)
