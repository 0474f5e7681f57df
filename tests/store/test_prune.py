import os
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.store.making import add_check, add_run, cli, dated_id, flip, paths_in, sealed_run
from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.jobs.prune import prune
from trainprint.store import claims
from trainprint.store.baselines import Baselines, move_path, promote
from trainprint.store.store import run_path, shared_paths
from trainprint.store.verify import verify_store

LAST_WEEK = datetime.now(UTC) - timedelta(days=7)


def plant(store, path, days_old=0):
    store.files.create(path, b"x")
    os.utime(store.full_path(path), (time.time() - days_old * 86400,) * 2)
    return path


def belongings(store, run_id, days_old=0):
    paths = (f"logs/{run_id}/log", f"operators/{run_id}/step-1.parquet", f"imported/{run_id}")
    return {plant(store, path, days_old) for path in paths}


def test_it_deletes_exactly_what_nothing_needs(store):
    former, current, bad, rerun, rechecked, spent = (add_run(store, bits=bits, days_old=30) for bits in range(6))
    twin, young = add_run(store, bits=9, days_old=30), add_run(store, bits=9)
    promote(store, former, "")
    promote(store, current, "")
    corrupt = add_check(store, bad, "corrupt", days_old=30, rerun=rerun.run)
    add_check(store, rechecked)
    old_check = add_check(store, spent, days_old=30)
    for run_id in (bad.run, young.run, dated_id(30)):
        belongings(store, run_id)
    for path in (f"reports/{corrupt.check}.html", "reports/mine.html", "fleet/.old.draft", "fleet/a.parquet"):
        plant(store, path, 30)
    for path in ("runs/.young.draft", f"data/{'a' * 64}.parquet", f"reports/{dated_id(0)}.html"):
        plant(store, path)
    stale = ("runs/.old.draft", f"data/{'b' * 64}.parquet", f"reports/{old_check.check}.html", "claims/a.b")
    doomed = {run_path(spent.run), run_path(twin.run), *shared_paths(spent), f"checks/{old_check.check}.parquet"}
    doomed |= belongings(store, spent.run) | belongings(store, dated_id(30), 30)
    doomed |= {plant(store, path, 30) for path in stale}
    plant(store, "meetings/live/a.call", 30)
    plant(store, "meetings/live/a.beat-9")
    doomed.add(plant(store, "meetings/dead/a.call", 30))
    before = paths_in(store)

    planned = cli(store, "prune", "--older-than", "7d", "--dry-run", "--json").json
    assert set(planned["files"]) == doomed and paths_in(store) == before
    assert cli(store, "prune", "--older-than", "1w", "--json").json == planned | {"dry_run": False}
    assert paths_in(store) == before - doomed and spent.run not in store.files.names("logs")
    assert set(planned["runs"]) == {spent.run, twin.run} and len(planned["spared_runs"]) == 5
    assert cli(store, "baseline", "rollback").code == 0
    assert "Deleted 0 runs: 0 files" in cli(store, "prune", "--older-than", "7d").out


def test_snapshots_go_once_their_run_is_stored_or_long_dead(store):
    stored, blamed = add_run(store), sealed_run(store, days_old=30)
    add_check(store, blamed, "corrupt", days_old=30)
    live, dead = dated_id(30), dated_id(30)
    kept = {plant(store, f"running/{run}/{n}.parquet", age) for run, n, age in [(live, 1, 30), (live, 2, 0)]}
    kept.add(plant(store, f"running/{blamed.run}/1.parquet", 30))
    plant(store, f"running/{dead}/1.parquet", 30)
    plant(store, f"running/{stored.run}/1.parquet")
    prune(store, LAST_WEEK)
    assert {path for path in paths_in(store) if path.startswith("running/")} == kept


@pytest.mark.parametrize("age", ["30", "-1d", "1,5d", "99999999w", ""])
def test_an_age_needs_a_unit(store, age):
    assert cli(store, "prune", f"--older-than={age}").code == 2


@pytest.mark.parametrize("kind", ["move", "check", "run"])
def test_damage_stops_it_before_any_deletion(store, kind):
    run = add_run(store, days_old=30)
    add_run(store, bits=1, days_old=30)
    move, check = move_path(promote(store, run, "").key, 1), f"checks/{add_check(store, run).check}.parquet"
    path = {"move": move, "check": check, "run": run_path(run.run)}[kind]
    flip(store.full_path(path))
    before = paths_in(store)
    with pytest.raises(StoreError, match=path):
        prune(store, LAST_WEEK)
    assert paths_in(store) == before


def test_an_old_damaged_run_goes_like_any_other(store):
    flip(store.full_path(run_path(add_run(store, days_old=30).run)))
    prune(store, LAST_WEEK)
    assert paths_in(store) == set()


def test_a_trace_that_a_writer_found_in_place_is_spared(any_store):
    old = add_run(any_store, days_old=30)
    run = sealed_run(any_store)
    assert prune(any_store, LAST_WEEK).runs == [old.run]
    any_store.add_run(run)
    any_store.verify_traces(run)
    assert any_store.files.walk("claims") == []


def test_what_is_written_after_the_survey_is_spared(store, monkeypatch):
    promoted, _ = add_run(store, days_old=30), add_run(store, bits=1, days_old=30)
    pruning, writes = claims.pruning, [lambda: promote(store, promoted, ""), lambda: add_run(store, bits=1)]

    def write_first(files, subjects):
        writes.pop(0)()
        return pruning(files, subjects)

    monkeypatch.setattr(claims, "pruning", write_first)
    assert prune(store, LAST_WEEK).spared_runs == [promoted.run]
    assert not writes and verify_store(store)[1] == []


def test_a_writer_that_comes_too_late_waits_and_writes_the_trace_anew(store):
    old = add_run(store, days_old=30)
    trace, written = old.ranks[0].trace, []
    writer = threading.Thread(target=lambda: written.append(add_run(store)))
    with claims.pruning(store.files, [trace]) as held:
        assert trace not in held
        writer.start()
        writer.join(0.3)
        assert writer.is_alive()
        store.files.delete(shared_paths(old)[0])
    writer.join()
    store.verify_traces(written[0])


def test_a_dead_pruner_holds_up_one_writer_once(store, monkeypatch):
    notice = plant(store, f"claims/{add_run(store).ranks[0].trace}.{dated_id(0)}.prune")
    monkeypatch.setattr(claims, "WRITER_PATIENCE_SECONDS", 0.1)
    add_run(store)
    assert not store.files.exists(notice)


def test_a_pruner_that_overstays_its_notice_deletes_nothing(store, monkeypatch):
    run = add_run(store, days_old=30)
    monkeypatch.setattr(claims, "PRUNER_SECONDS", -1)
    with pytest.raises(StoreError, match="too slowly"):
        prune(store, LAST_WEEK)
    assert store.ids("runs") == [run.run]


def test_a_pruned_run_cannot_become_a_baseline(store):
    run = add_run(store, days_old=30)
    prune(store, LAST_WEEK)
    with pytest.raises(DamagedFileError, match="is missing"):
        Baselines.of(store, run.workload).move(run, run.platform, action="create", provisional=True, reason="")
