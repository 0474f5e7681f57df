"""The ways in which Great Expectations passes what it should not, and the speed test."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.store.making import add_run
from trainprint.comparison.runs import compare_stored
from trainprint.core.settings import Expectations
from trainprint.store.store import Store
from trainprint.verdicts.speed import pace_of
from trainprint.verdicts.suites import standard_outcomes, users_outcomes


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def good(store):
    run = add_run(store, steps=2)
    return replace(run, losses=[0.5, 0.4], metrics={"train_loss": 0.4, "throughput": None})


def passes(store, run, reference):
    return all(outcome.success for outcome in standard_outcomes(run, reference, compare_stored(store, reference, run)))


def test_only_an_equal_run_passes_and_nothing_does_not_equal_nothing(store, good):
    empty = replace(good, ranks=[], fingerprint=None)
    more_ranks = replace(good, ranks=[*good.ranks, replace(good.ranks[0], rank=1)])
    assert passes(store, good, good) and not passes(store, empty, empty)
    for other in (empty, more_ranks, add_run(store, steps=2, bits=1), add_run(store, steps=3)):
        assert not passes(store, other, good)


@pytest.mark.parametrize("losses", [[math.nan, math.nan], [0.5, math.inf], [None, -math.inf]])
def test_losses_that_are_not_finite_fail(good, losses):
    assert not all(outcome.success for outcome in standard_outcomes(replace(good, losses=losses), None, None))


def test_a_users_expectation_fails_when_it_has_nothing_to_test(good):
    between = {"type": "expect_column_values_to_be_between", "max_value": 0.45}
    columns = ["train_loss", "throughput", "no_such_column"]
    users = Expectations(run=[between | {"column": name} for name in columns], steps=[between | {"column": "loss"}])
    assert [outcome.success for outcome in users_outcomes(good, None, users)] == [False, True, False, False]


def timed(run, *times):
    return replace(run, step_times_ms=[999.0, *times])


def test_slowness_allows_for_the_baselines_noise(good):
    steady = pace_of([timed(good, 100, 100, 101, 99, 100)], 0.1, "")
    noisy = pace_of([timed(good, 100, 80, 120, 90, 110)], 0.1, "")
    assert steady.is_exceeded_by(timed(good, 115, 115, 115))
    assert not noisy.is_exceeded_by(timed(good, 115, 115, 115))
    assert not steady.is_exceeded_by(timed(good, 100, 100, 900))


@given(st.lists(st.floats(95, 105), min_size=5, max_size=50), st.floats(200, 1e6))
def test_one_slow_node_does_not_raise_the_limit_past_itself(good, medians, slow):
    assert max(medians) <= pace_of([timed(good, each) for each in (*medians, slow)], 0.11, "").limit_ms < slow
