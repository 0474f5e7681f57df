import pytest

from tests.store.making import add_run, cli, flip, verdict_on
from trainprint.store.baselines import Baselines, move_path, promote
from trainprint.store.store import Store, shared_paths


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def promoted(store, **options):
    run = add_run(store, **options)
    assert cli(store, "baseline", "promote", run.run, "--reason", "upgrade").code == 0
    return run


def current(store):
    return [baseline["run"] for baseline in cli(store, "baseline", "list", "--json").json]


def test_each_platform_has_its_baseline_and_an_unfit_run_is_refused(store):
    old, new = promoted(store), promoted(store, bits=1, torch="2")
    refused = cli(store, "baseline", "promote", add_run(store, faulted=True).run)
    assert refused.code == 2 and "a fault was planted" in refused.err
    assert current(store) == [old.run, new.run] and "torch=2" in cli(store, "baseline", "list").out
    cli(store, "baseline", "rollback")
    assert current(store) == [old.run]


def test_rollbacks_walk_back_and_can_be_undone(store):
    one, two, three = (promoted(store, bits=bits) for bits in range(3))
    for expected in (two, one):
        assert cli(store, "baseline", "rollback", "job", "--reason", "bad driver").code == 0
        assert current(store) == [expected.run]
    assert verdict_on(store, add_run(store)).verdict == "match"
    cli(store, "baseline", "rollback", "--to", "3")
    assert current(store) == [three.run]
    history = cli(store, "baseline", "history", "--json").json
    assert [
        (move["number"], move["action"], move["restores"], move["run"], move["reason"]) for move in history[2:]
    ] == [
        (3, "promote", None, three.run, "upgrade"),
        (4, "rollback", 2, two.run, "bad driver"),
        (5, "rollback", 1, one.run, "bad driver"),
        (6, "rollback", 3, three.run, ""),
    ]
    assert "rollback to 2" in cli(store, "baseline", "history").out
    assert cli(store, "baseline", "rollback", "--to", "6").code == 2


def test_each_move_names_its_own_account(store, monkeypatch):
    for user, bits in (("ann", 0), ("bob", 1)):
        monkeypatch.setenv("LOGNAME", user)
        promoted(store, bits=bits)
    monkeypatch.setenv("LOGNAME", "cy")
    cli(store, "baseline", "rollback")
    assert [move["by"] for move in cli(store, "baseline", "history", "--json").json] == ["ann", "bob", "cy"]


def test_the_first_move_is_undone_only_when_spelt_out(store):
    assert cli(store, "baseline", "rollback").code == 2
    run = promoted(store)
    refused = cli(store, "baseline", "rollback")
    assert refused.code == 2 and "--to 0" in refused.err and current(store) == [run.run]
    assert cli(store, "baseline", "rollback", "--to", "0").code == 0 and current(store) == []
    assert cli(store, "baseline", "history", "job", "--json").json[-1]["run"] is None
    assert cli(store, "baseline", "rollback").code == 2 and cli(store, "verify").code == 0
    assert cli(store, "baseline", "rollback", "--to", "1").code == 0 and current(store) == [run.run]


def test_a_workload_is_named_by_name_key_or_run(store):
    promoted(store, name="other")
    run = promoted(store)
    key = Baselines.of(store, run.workload).key
    for reference in ("job", key[:8], run.run, "job@latest"):
        assert [move["key"] for move in cli(store, "baseline", "history", reference, "--json").json] == [key]
    assert "2 workloads fit" in cli(store, "baseline", "rollback").err
    assert "Did you mean 'job'" in cli(store, "baseline", "history", "jobb").err
    assert "never had a baseline" in cli(store, "baseline", "history", add_run(store, name="new").run).err


def test_a_damaged_move_can_be_rolled_back_but_not_restored(store):
    one, two = promoted(store), promoted(store, bits=1)
    flip(store.full_path(move_path(Baselines.of(store, two.workload).key, 2)))
    assert "000002.parquet is damaged" in cli(store, "baseline", "list").err
    assert cli(store, "baseline", "rollback", "job").code == 0 and current(store) == [one.run]
    assert cli(store, "baseline", "rollback", "--to", "2").code == 3
    flip(store.full_path(shared_paths(one)[0]))
    assert cli(store, "baseline", "rollback", "--to", "1").code == 3


def test_a_rollback_never_undoes_a_move_that_came_meanwhile(store, monkeypatch):
    promoted(store), promoted(store, bits=1)
    rival, publish = add_run(store, bits=2), Baselines.publish

    def lose_the_race(self, state):
        monkeypatch.undo()
        promote(store, rival, "")
        return publish(self, state)

    monkeypatch.setattr(Baselines, "publish", lose_the_race)
    assert "moved meanwhile" in cli(store, "baseline", "rollback").err and current(store) == [rival.run]
