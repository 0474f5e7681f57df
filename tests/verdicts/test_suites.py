"""The ways in which Great Expectations passes what it should not."""

import math
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from trainprint.core.settings import Expectations
from trainprint.store.records import Run
from trainprint.verdicts.speed import is_slow
from trainprint.verdicts.suites import passed, validate_run


def rank(number, fingerprint="ffffffffffffffff" * 4):
    return {"rank": number, "fingerprint": fingerprint, "tensors": 9}


GOOD = Run(
    "id", "name", "node", datetime.now(UTC), "complete", {}, {}, "f", 2, [rank(0), rank(1)],
    losses=[0.5, 0.4], step_times_ms=[1.0, 1.0], metrics={"train_loss": 0.4, "throughput": None},
)  # fmt: skip


def test_an_equal_run_passes():
    outcomes = validate_run(GOOD, GOOD, Expectations())
    assert outcomes.equal and passed(outcomes.finiteness)
    assert not validate_run(GOOD, None, Expectations()).equal


@pytest.mark.parametrize(
    "ranks", [[], [rank(0)], [rank(0), rank(1), rank(2)], [rank(0), rank(1, None)], [rank(0), rank(1, "f" * 63 + "e")]]
)
def test_missing_or_other_digests_fail(ranks):
    assert not validate_run(replace(GOOD, ranks=ranks), GOOD, Expectations()).equal


@pytest.mark.parametrize("ranks", [[], [rank(0, None)]])
def test_nothing_does_not_equal_nothing(ranks):
    empty = replace(GOOD, ranks=ranks)
    assert not validate_run(empty, empty, Expectations()).equal


@pytest.mark.parametrize("losses", [[math.nan, math.nan], [0.5, math.inf], [None, -math.inf]])
def test_losses_that_are_not_finite_fail(losses):
    assert not passed(validate_run(replace(GOOD, losses=losses), None, Expectations()).finiteness)


def test_a_users_expectation_fails_when_it_has_nothing_to_test():
    between = {"type": "expect_column_values_to_be_between", "max_value": 0.45}
    columns = ["train_loss", "throughput", "no_such_column"]
    users = Expectations(run=[between | {"column": name} for name in columns], steps=[between | {"column": "loss"}])
    assert [outcome.success for outcome in validate_run(GOOD, None, users).users] == [False, True, False, False]


def test_slowness_allows_for_the_baselines_noise():
    def timed(*times):
        return replace(GOOD, step_times_ms=[999.0, *times])

    steady, noisy = timed(100, 100, 101, 99, 100), timed(100, 80, 120, 90, 110)
    assert is_slow(timed(115, 115, 115), steady, 0.1)
    assert not is_slow(timed(115, 115, 115), noisy, 0.1)
    assert not is_slow(timed(100, 100, 900), steady, 0.1)
    assert not is_slow(timed(900, 900, 900), steady, None)
