"""Whatever happens to the index, every answer is the one that reading all the files gives."""

import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from tests.store.making import add_check, add_run, cli, dated_id, flip, paths_in
from trainprint.cli import columns
from trainprint.core.places import Device
from trainprint.core.verdict import Next, Recurrence, Verdict
from trainprint.jobs.prune import prune
from trainprint.store import fleets, index, parquet
from trainprint.store.check_index import checks_of, checks_on
from trainprint.store.fleets import Clear, add_clear, add_fleet
from trainprint.store.records import Check, new_id, time_of
from trainprint.store.run_lists import read_set_aside
from trainprint.store.store import Store, run_path
from trainprint.verdicts.state import NodeState, node_states, open_faults_of, states_after

NODES = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(index, "MAX_UNINDEXED", 2)
    monkeypatch.setattr(fleets, "_GROUP_ROWS", 2)
    monkeypatch.setattr(columns, "_BATCH_ROWS", 3)


def add_copies(store, model, count, **fields):
    runs = [replace(model, run=new_id(), **fields) for _ in range(count)]
    for run in runs:
        store.create_record(run_path(run.run), run)
    return sorted(run.run for run in runs)


def listed(store, *words):
    return [run["run"] for run in cli(store, "runs", "--json", *words).json]


def parts(store, folder="runs"):
    return sorted(Path(store.location, "index", folder).glob("*.parquet"))


def disturb(store, chance):
    """Lose, damage or repeat a part of an index."""
    if found := sorted(Path(store.location).glob("index/*/*.parquet")):
        part = chance.choice(found)
        chance.choice([Path.unlink, flip, lambda path: shutil.copy(path, path.with_stem(new_id()))])(part)


@pytest.mark.parametrize("seed", range(4))
def test_runs_lists_what_the_files_hold_whatever_befalls_the_index(store, seed):
    chance, model = random.Random(seed), add_run(store)
    os.remove(store.full_path(run_path(model.run)))
    runs, clock = [], time.time() - 10_000
    for _ in range(15):
        for _ in range(chance.randrange(6)):
            run = replace(
                model, run=dated_id(chance.uniform(1, 9)), node=chance.choice(NODES), name=chance.choice("xy")
            )
            runs.append(run := replace(run, rerun_of=chance.choice([None, None, model.run])))
            store.create_record(run_path(run.run), run)
            os.utime(store.full_path(run_path(run.run)), (clock := clock + 5, clock))
        for run in [run for run in runs if chance.random() < 0.15]:
            runs.remove(run)
            store.files.delete(run_path(run.run))
        if chance.random() < 0.4:
            disturb(store, chance)
        node, limit = chance.choice(NODES), chance.randrange(1, 5)
        assert listed(store, "--node", node, "--limit", limit) == [run.run for run in runs if run.node == node][-limit:]
        assert listed(store) == [run.run for run in runs]
        firsts = [run.run for run in runs if run.name == "x" and not run.rerun_of]
        assert cli(store, "show", "x@latest", "--json").json.get("run") == (firsts[-1] if firsts else None)
    assert 1 <= len(parts(store)) <= 5


def test_indexed_runs_are_not_opened_again_and_new_ones_are(any_store, monkeypatch):
    model = add_run(any_store)
    older = [model.run, *add_copies(any_store, model, 5)]
    assert sorted(listed(any_store)) == sorted(older)
    (new,) = add_copies(any_store, model, 1, name="new")
    opened, read = [], Store.run
    monkeypatch.setattr(Store, "run", lambda self, run_id: opened.append(run_id) or read(self, run_id))
    assert sorted(listed(any_store)) == sorted([*older, new])
    assert "Did you mean 'job'?" in cli(any_store, "show", "jbo@latest").err
    assert set(opened) == {new}


def test_readers_and_writers_at_once_never_miss_a_run(any_store):
    model = add_run(any_store)

    def write_and_read(_):
        store, own = Store(any_store.location), set()
        for _ in range(4):
            own.update(add_copies(store, model, 3))
            found = store.run_index("name").newest(None, lambda rows: rows["name"].is_valid(), problems := [])
            assert own <= set(ids := found["file"].to_pylist()) and len(ids) == len(set(ids)) and not problems
        return own

    with ThreadPoolExecutor(4) as pool:
        written = {model.run}.union(*pool.map(write_and_read, range(4)))
    assert sorted(listed(any_store)) == sorted(written) and cli(any_store, "verify").code == 0


def test_an_unreadable_run_is_named_each_time_and_no_older_one_is_the_latest(store):
    model = add_run(store, days_old=1)
    *_, newest = add_copies(store, model, 5)
    flip(store.full_path(run_path(newest)))
    for _ in range(2):
        result = cli(store, "runs", "--json")
        assert len(result.json) == 5 and result.err.count(newest) == 1
        assert cli(store, "show", "job@latest").code == 3
    flip(store.full_path(run_path(newest)))
    assert store.find_run("job@latest").run == newest


def test_the_newest_runs_of_a_store_without_an_index_do_not_cost_all(store, monkeypatch):
    runs = add_copies(store, add_run(store, days_old=1), 80)
    opened, read = [], Store.run
    monkeypatch.setattr(Store, "run", lambda self, run_id: opened.append(run_id) or read(self, run_id))
    reader = Store(store.location, updates_indexes=False)
    assert reader.find_run("latest").run == runs[-1] and len(set(opened)) < 60
    assert not parts(store)


def test_an_index_that_cannot_be_written_or_is_of_another_shape_changes_no_answer(store):
    runs = sorted([(model := add_run(store)).run, *add_copies(store, model, 5)])
    store.files.create("index", b"a file is in the way")
    before = paths_in(store)
    assert sorted(listed(store)) == runs and paths_in(store) == before
    store.files.delete("index")
    store.files.create(f"index/runs/{new_id()}.parquet", parquet.encode(pa.table({"file": runs})))
    assert sorted(listed(store)) == runs and len(parts(store)) == 1


def test_any_name_is_listed_as_it_was_stored(store):
    names = ['"quoted" \\', "tab\t\x1b[31m", "日本語", "", "x" * 500, "plain"]
    model = add_run(store, days_old=1)
    for name in names:
        add_copies(store, model, 1, name=name, fingerprint=None, dry=True, rerun_of=model.run)
    result = cli(store, "runs", "--json")
    stored = [store.run(run["run"]).to_json() for run in result.json]
    assert result.out == json.dumps([{key: run[key] for key in result.json[0]} for run in stored], indent=2) + "\n"
    assert sorted(run["name"] for run in stored[1:]) == sorted(names)
    text = cli(store, "runs").out
    assert "\x1b" not in text and len(text.splitlines()) == 8 and text.count("complete, rerun, dry  3      -") == 6
    assert listed(store, "--name", "\udcff") == []


def test_a_clear_sets_aside_only_the_runs_that_may_be_its_nodes(store):
    model = add_run(store, node="other")
    own, (damaged,) = add_copies(store, model, 3, node="a"), add_copies(store, model, 1)
    flip(store.full_path(run_path(damaged)))
    add_check(store, store.run(own[0]))
    (clear,) = cli(store, "fleet", "clear", "a", "--reason", "repaired", "--json").json["cleared"]
    assert read_set_aside(store, clear["earlier_runs"]) == {*own, damaged}


@pytest.mark.parametrize("seed", range(2))
def test_prune_deletes_the_same_with_an_index_and_opens_nothing_that_stays(store, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    for number in range(24):
        run = add_run(store, bits=chance.randrange(12), days_old=(age := chance.choice([1, 30])), steps=1)
        store.add_logs(run.run, {"rank-0.log": b"words"})
        check = Check(dated_id(chance.choice([1, age])), datetime.now(UTC), Verdict.MATCH, Next.NONE, 0, "", "job", "a")
        check = replace(check, run=run.run, report=store.full_path(page := f"reports/{check.check}.html"))
        store.files.create(page, b"page")
        check = replace(check, verdict=Verdict.CORRUPT, suspects=["a"]) if number % 7 == 0 else check
        chance.choice([store.add_check, lambda row: add_fleet(store, [row])])(check)
    plain = Store(shutil.copytree(store.location, tmp_path / "plain"), updates_indexes=False)
    assert not cli(store, "prune", "--older-than", "9w", "--json").json["files"] and parts(store)
    opened, read = [], Store.run
    monkeypatch.setattr(Store, "run", lambda self, run_id: opened.append(run_id) or read(self, run_id))
    pruned = prune(store, last_week := datetime.now(UTC) - timedelta(days=7))
    assert pruned.runs and pruned.spared_runs and not opened
    assert sorted(pruned.files) == sorted(prune(plain, last_week).files)
    assert cli(store, "verify").code == 0 and sorted(listed(store)) == store.ids("runs") == store.files.names("logs")


def some_verdict(chance, check_id, runs):
    verdict = chance.choice([Verdict.MATCH] * 4 + [Verdict.DRIFT, Verdict.INCONCLUSIVE, Verdict.CORRUPT])
    node, other = chance.sample(NODES, 2)
    check = Check(check_id, datetime.now(UTC), verdict, Next.NONE, 0, f"{chance.random()}", "job", node)
    if verdict is Verdict.INCONCLUSIVE and chance.random() < 0.5:
        return replace(check, name="", exit_code=3)
    check = replace(check, run=chance.choice(runs[-6:]), drill=chance.random() < 0.1, workload_key="key")
    check = replace(check, device=chance.choice([Device(), Device("cuda:0"), Device("cuda:0", "H100", "uuid", "pci")]))
    if verdict is Verdict.CORRUPT:
        # Without suspects it is a verdict of the first release.
        named = chance.choice([{"suspects": [node]}, {"suspects": [node, other]}, {"node": f"{node},{other}"}, {}])
        return replace(check, next=Next.DRAIN, exit_code=1, recurrence=chance.choice([None, *Recurrence]), **named)
    hosts, suspects = chance.choice([([], []), ([], []), ([node, other], []), ([], [other])])
    return replace(check, hosts=hosts, suspects=suspects, exit_code=int(verdict is not Verdict.MATCH))


@pytest.mark.parametrize("seed", range(6))
def test_states_and_histories_are_those_that_all_the_verdicts_give(store, seed):
    chance, model = random.Random(seed), add_run(store)
    runs, checks, clears = [], [], []
    for step in range(1, 61):
        runs.append(dated_id(100 - step + 0.5))
        check_id, kind = dated_id(100 - step), chance.random()
        if kind < 0.6:
            checks.append(some_verdict(chance, check_id, runs))
            store.add_check(checks[-1])
        elif kind < 0.93:
            checks += (rows := [some_verdict(chance, check_id, runs) for _ in range(5)])
            add_fleet(store, rows)
        else:
            lifted = chance.sample(runs, len(runs) // 2)
            clears.append(Clear(check_id, datetime.now(UTC), chance.choice(NODES), "why", "me", lifted))
            add_clear(store, clears[-1])
        if step % 12:
            continue
        disturb(store, chance)
        expected, found = states_after(store, checks, clears), node_states(store, problems := [])
        for node in NODES:
            wanted, state = expected.get(node, NodeState()), found.get(node, NodeState())
            assert replace(state, last_run=None) == wanted
            assert open_faults_of(store, node, problems) == wanted.open_faults
        naming = [each for each in checks if node in (*each.node.split(","), *each.hosts, *each.suspects)]
        assert checks_on(store, node, problems) == naming and checks_on(store, node, [], limit=3) == naming[-3:]
        of_run = [each for each in checks if each.run == runs[-4]]
        assert checks_of(store, replace(model, run=runs[-4]), problems, in_fleets=True) == of_run
        assert not problems
    assert parts(store, "checks") and parts(store, "fleets")


def test_a_nodes_state_opens_only_the_verdicts_that_still_count(store, monkeypatch):
    def give(days_old, verdict):
        check_id = dated_id(days_old)
        when, run_id = datetime.fromtimestamp(time_of(check_id), UTC), dated_id(days_old + 0.5)
        store.add_check(check := Check(check_id, when, verdict, Next.NONE, 0, "", "job", "a", run_id, suspects=["a"]))
        return check

    lifted, standing = give(30, Verdict.CORRUPT), give(29, Verdict.CORRUPT)
    add_clear(store, Clear(dated_id(28), datetime.now(UTC), "a", "why", "me", [lifted.run]))
    *_, newest = (give(days_old, Verdict.MATCH) for days_old in range(20, 0, -1))
    node_states(store, [])
    opened, read = [], Store.check
    monkeypatch.setattr(Store, "check", lambda self, name: opened.append(name) or read(self, name))
    assert node_states(store, [])["a"].present == standing
    assert sorted(opened) == [standing.check, newest.check]
    flip(store.full_path(f"checks/{standing.check}.parquet"))
    node_states(store, problems := [])
    assert standing.check in str(problems[0])
