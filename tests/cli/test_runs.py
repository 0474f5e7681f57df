import pytest

from tests.store.making import add_changed, add_check, add_run, cli, flip
from trainprint.core.platform import Platform
from trainprint.store.store import Store, run_path


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def listed(store, *words):
    return [run["run"] for run in cli(store, "runs", "--json", *words).json]


def test_runs_are_filtered_then_limited_and_the_newest_is_last(store):
    assert listed(store) == [] and "No runs" in cli(store, "runs").out
    kinds = [("a", "x"), ("a", "y"), ("b", "y")]
    one, two, three = (
        add_run(store, name=name, node=node, days_old=3 - at).run for at, (name, node) in enumerate(kinds)
    )
    assert listed(store) == [one, two, three] == [line.split()[0] for line in cli(store, "runs").out.splitlines()[1:]]
    assert listed(store, "--node", "y") == listed(store, "--limit", "2") == [two, three]
    assert listed(store, "--name", "a", "--limit", "1") == [two]
    assert cli(store, "runs", "--limit", "-1").code == 2


def test_a_damaged_run_is_named_and_the_others_are_listed(store):
    good, bad = add_run(store, days_old=1), add_run(store)
    flip(store.full_path(run_path(bad.run)))
    done = cli(store, "runs", "--json")
    assert [run["run"] for run in done.json] == [good.run] and f"{bad.run}.parquet is damaged" in done.err
    assert (cli(store, "show", "latest").code, cli(store, "show", good.run).code) == (3, 0)


def test_show_has_the_run_with_its_own_checks_and_logs(store):
    run, other = add_run(store, days_old=1), add_run(store)
    checks = [add_check(store, run, "drift", days_old=0.5), add_check(store, other, rerun=run.run)]
    add_check(store, other, "slow")
    store.add_logs(run.run, {"output.log": b"text"})
    document, shown = cli(store, "show", run.run[:-2], "--json").json, cli(store, "show", run.run).out
    assert document["fingerprint"] == run.fingerprint and document["platform"] == run.platform
    assert [check["check"] for check in document["checks"]] == [check.check for check in checks]
    assert document["logs"] == [store.full_path(f"logs/{run.run}/output.log")]
    assert all(word in shown for word in (run.fingerprint, "drift: why", "train_loss", "strict", *document["logs"]))
    assert "slow" not in shown and cli(store, "show", "nothing").code == 2


def test_show_counts_the_modules_of_a_large_project_and_its_json_lists_them(store):
    platform = Platform({f"module:project.part{number}": "hash" for number in range(2000)})
    run = add_changed(store, {"platform": platform})
    shown = cli(store, "show", run.run).out
    assert shown.count("module:") < 50 and "more, which --json lists" in shown
    assert cli(store, "show", run.run, "--json").json["platform"] == platform
