"""No node's clock can hide a run or a node."""

import os
import random
import time

import pytest

from tests.fleet.test_check import add_fleet, check, verdicts, with_baseline
from tests.store.making import add_changed, add_run, cli
from trainprint.store.store import Store, run_path

HOURS = 1 / 24


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store")
    with_baseline(store)
    return store


def let_time_pass(store):
    """Make every stored file a minute older."""
    for entry in store.files.walk(""):
        os.utime(store.full_path(entry.path), (entry.modified - 60,) * 2)


@pytest.mark.parametrize("hours_behind", [-8, -0.1, 0.1, 30])
def test_the_latest_run_is_the_last_to_arrive(store, hours_behind):
    for node, days_old in (("a", 0), ("skewed", hours_behind * HOURS), ("b", 0)):
        let_time_pass(store)
        run = add_run(store, node=node, days_old=days_old)
        assert store.find_run("latest").run == store.find_run("job@latest").run == run.run


def test_a_store_that_was_copied_without_its_times_keeps_its_order(store):
    runs = [add_run(store, days_old=days).run for days in (3, 2, 1)]
    for run_id in store.ids("runs"):
        os.utime(store.full_path(run_path(run_id)), (time.time() - random.Random(run_id).random(),) * 2)
    assert list(store.arrivals())[1:] == runs


@pytest.mark.parametrize("hours_behind", [-8, 0.1, 25, 3000])
@pytest.mark.parametrize("was_cleared", [False, True])
def test_wrong_bits_are_judged_whatever_their_date(store, hours_behind, was_cleared):
    add_fleet(store, "xxx")
    assert check(store)["exit_code"] == 0
    if was_cleared:
        cli(store, "fleet", "clear", "n2", "--reason", "A new card.")
    add_run(store, node="n2", bits="y", days_old=hours_behind * HOURS)
    assert check(store)["drain"] == ["n2"]
    cli(store, "fleet", "clear", "n2", "--reason", "Another new card.")
    assert verdicts(check(store)) == "match match"


@pytest.mark.parametrize("hours_behind", [-8, 0.1, 30])
def test_an_earlier_pass_does_not_hide_a_crash(store, hours_behind):
    add_fleet(store, "xxx")
    let_time_pass(store)
    add_changed(store, {"status": "crashed"}, node="n2", bits="x", steps=2, days_old=hours_behind * HOURS)
    for _ in range(2):
        assert verdicts(check(store)) == "match inconclusive match"


def test_a_node_that_is_behind_or_silent_is_named_until_it_is_cleared_also_after_prune(store):
    add_fleet(store, "xxx")
    check(store)
    add_run(store, node="n4", bits="x", days_old=30 * HOURS)
    for _ in range(2):
        assert verdicts(check(store)) == "match match match inconclusive"
    cli(store, "prune", "--older-than", "0s")
    add_fleet(store, "xxx")
    assert verdicts(check(store)) == "match match match inconclusive"
    assert cli(store, "fleet", "clear", "n4", "--reason", "It was retired.").code == 0
    assert check(store)["exit_code"] == 0
