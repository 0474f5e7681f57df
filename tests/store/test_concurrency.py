import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.store.making import add_run, paths_in
from trainprint.store.baselines import all_baselines, move_numbers, promote, workload_keys
from trainprint.store.verify import verify_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses /proc")


@pytest.fixture
def writers(tmp_path):
    def run(*words):
        done = subprocess.run(
            [sys.executable, "-m", "tests.store.writers", *words],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        said = json.loads(done.stdout)
        assert [message["failure"] for message in said if isinstance(message, dict) and "failure" in message] == []
        return said

    return run


def test_200_kills_lose_nothing_and_show_nothing_partial(store, writers):
    said = writers("kills", store.location)
    finished = {message["run"] for message in said if "run" in message}
    assert finished and finished <= set(store.ids("runs"))
    assert verify_store(store)[1] == []
    assert all(store.run(run).complete for run in store.ids("runs"))
    (key,) = workload_keys(store)
    assert {message["move"] for message in said if "move" in message} <= set(move_numbers(store, key))
    assert len(all_baselines(store)[0]) == 1
    assert any(path.startswith("claims/") for path in paths_in(store)), "no kill fell inside a write"


def test_sixteen_agreeing_first_runs_make_one_baseline(any_store, writers):
    said = writers("race", any_store.location, "agree")
    assert Counter(message["verdict"] for message in said) == {"baselined": 1, "match": 15}
    (baseline,), _ = all_baselines(any_store)
    assert {message["baseline"] for message in said} == {baseline.run}
    assert not baseline.provisional and move_numbers(any_store, baseline.key) == [1, 2]
    assert any_store.ids("runs") == sorted(message["run"] for message in said)
    assert len(any_store.ids("checks")) == 16 and len(any_store.files.names("traces")) == 1
    assert verify_store(any_store)[1] == []


def test_the_losers_of_a_race_are_held_to_the_winner(store, writers):
    said = writers("race", store.location, "differ")
    # Only the winner's node has given its bits, so either node may be at fault.
    assert Counter(message["verdict"] for message in said) == {"baselined": 1, "inconclusive": 15}
    (baseline,), _ = all_baselines(store)
    assert {message["baseline"] for message in said} == {baseline.run}


def test_prune_beside_writers_leaves_every_new_run_whole(store, writers):
    first, *written = writers("beside_prune", store.location)
    assert first["pruned"] > 0 and len(written) == 24
    assert {message["run"] for message in written} <= set(store.ids("runs"))
    assert verify_store(store)[1] == []


@pytest.mark.parametrize(("hindrance", "cause"), [("full", "File too large"), ("read-only", "Permission denied")])
def test_a_store_that_takes_no_more_says_why_and_stays_whole(store, writers, hindrance, cause):
    run = add_run(store)
    promote(store, run, "")
    before, everything = paths_in(store), [Path(store.location), *Path(store.location).rglob("*")]
    for path in everything:
        path.chmod(0o555 if hindrance == "read-only" else 0o755)
    *errors, still_read = writers("hindered", store.location, hindrance)
    for path in everything:
        path.chmod(0o755)
    assert len(errors) == 3 and all("cannot write to the store" in error and cause in error for error in errors), errors
    assert still_read == run.run
    assert paths_in(store) == before and verify_store(store)[1] == []
