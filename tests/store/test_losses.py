"""What is still said when the store takes no more, or has lost a part of itself."""

import resource
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.fleet.test_check import add_fleet, check, with_baseline
from tests.store.making import add_check, add_run, cli, flip, paths_in
from trainprint.store import holds
from trainprint.store.baselines import promote
from trainprint.store.index import MAX_UNINDEXED
from trainprint.store.store import Store


@contextmanager
def full_disk():
    """Python ignores SIGXFSZ, so a write past the limit fails. A list of nodes still fits."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def checked(store, run):
    return cli(store, "check", run.run, "--json").json


def problems(store):
    found = cli(store, "verify", "--json")
    assert found.code == (3 if found.json["problems"] else 0)
    return [problem["file"] for problem in found.json["problems"]]


def unmount(store, folder):
    shutil.rmtree(store.full_path(folder))
    Path(store.full_path(folder)).symlink_to(Path(store.location).parent / "away" / folder)


def test_a_verdict_that_cannot_be_stored_is_printed_and_a_pass_exits_3(store):
    with_baseline(store)
    good, bad, new = *add_fleet(store, "xy"), add_run(store, name="new")
    checked(store, good)
    with full_disk():
        results = [cli(store, "check", run.run, "--json") for run in (good, bad, new)]
    assert [(each.json["verdict"], each.json["next"], each.json["exit_code"], each.code) for each in results] == [
        ("match", "retry", 3, 3),
        ("corrupt", "drain", 1, 1),
        ("inconclusive", "review", 3, 3),
    ]
    assert all("could not be stored" in each.err and "File too large" in each.json["notes"][-1] for each in results)
    assert len(store.ids("checks")) == 1 and problems(store) == []


@pytest.mark.parametrize(("bits", "code", "drain"), [("xxy", 1, "n3\n"), ("xxx", 3, "")])
def test_a_fleet_that_cannot_be_stored_still_writes_its_drain_file(store, tmp_path, bits, code, drain):
    # This baseline is provisional, so the fleet check also fails to confirm it.
    checked(store, add_run(store, node="n1", bits="x"))
    add_fleet(store, bits)
    (file := tmp_path / "drain").write_text("yesterday\n")
    with full_disk():
        result = cli(store, "fleet", "check", "--drain", file)
    assert (result.code, file.read_text()) == (code, drain) and "could not be stored" in result.out
    assert check(store)["drain"] == drain.split()


def test_a_file_that_cannot_be_written_costs_neither_the_verdict_nor_the_other_files(store, tmp_path):
    add_fleet(store, "xxy")
    result = cli(store, "fleet", "check", "--json", "--junit", "/dev/full", "--drain", tmp_path / "drain")
    assert (result.code, result.json["verdict"], (tmp_path / "drain").read_text()) == (3, "corrupt", "n3\n")
    assert "/dev/full" in result.json["error"]


@pytest.mark.parametrize("witness", ["receipts", "checks", "fleets"])
@pytest.mark.parametrize("remedy", ["promote", "import"])
def test_a_lost_baseline_is_not_replaced_until_a_person_does_it(store, tmp_path, witness, remedy):
    first = add_fleet(store, "xxx")[0]
    if witness == "receipts":
        promote(store, first, "")
        promote(store, first, "")
    else:
        assert (checked(store, first) if witness == "checks" else check(store))["verdict"] == "baselined"
        shutil.rmtree(store.full_path("receipts"))
    cli(store, "export", "-o", tmp_path / "backup.zip")
    shutil.rmtree(store.full_path("baselines"))

    other = add_fleet(store, "yyy")[0]
    (lost,) = problems(store)
    for verdict in (checked(store, other), check(store)):
        assert (verdict["verdict"], lost in verdict["reason"]) == ("inconclusive", True)
    assert cli(store, "prune", "--older-than", "1s").code == 3
    assert checked(store, add_run(store, name="unrelated"))["verdict"] == "baselined"

    words = ["import", tmp_path / "backup.zip"] if remedy == "import" else ["baseline", "promote", first.run]
    assert cli(store, *words).code == 0
    assert (problems(store), checked(store, other)["verdict"]) == ([], "corrupt")


def test_an_older_baseline_does_not_come_back_when_the_newest_is_lost(store):
    old, new = add_fleet(store, "xy")
    promote(store, old, "")
    store.files.delete(lost := f"baselines/{promote(store, new, '').key}/000002.parquet")
    assert (problems(store), checked(store, add_run(store, bits="y"))["verdict"]) == ([lost], "inconclusive")


@pytest.mark.parametrize("folder", ["checks", "baselines", "runs", "traces"])
def test_a_folder_on_a_disk_that_is_away_is_not_an_empty_one(store, folder):
    with_baseline(store)
    assert checked(store, add_run(store, node="n2", bits="y", days_old=9))["verdict"] == "corrupt"
    good = add_fleet(store, "xxx")[1]
    unmount(store, folder)
    before = paths_in(store)
    assert cli(store, "prune", "--older-than", "1s").code == 3 and paths_in(store) == before
    assert problems(store) == [folder]
    assert cli(store, "check", good.run).code == 3 and cli(store, "fleet", "check").code != 0


def test_a_dead_link_in_place_of_a_file_is_named(store):
    path = f"checks/{add_check(store, add_run(store)).check}.parquet"
    store.files.delete(path)
    Path(store.full_path(path)).symlink_to("away")
    assert problems(store) == [path]


def test_a_hold_outlasts_the_age_at_which_claims_go_stale(store, monkeypatch):
    monkeypatch.setattr(holds, "RENEWAL_SECONDS", 0.2)
    with store.holding_new_runs():
        run = add_run(store, days_old=2)
        first = set(store.files.names("claims"))
        for name in first:
            store.files.delete(f"claims/{name}")
        while not store.files.names("claims"):
            time.sleep(0.05)
        assert cli(store, "prune", "--older-than", "1d", "--json").json["spared_runs"] == [run.run]
    assert cli(store, "prune", "--older-than", "1d", "--json").json["runs"] == [run.run]


def test_one_verdict_reads_only_the_checks_that_accuse_its_node(store, monkeypatch):
    with_baseline(store)
    bad = add_fleet(store, "xxy")[2]
    check(store)
    alone = checked(store, add_run(store, node="n4", bits="y"))
    good = {node: add_run(store, node=node, bits="x") for node in ("n2", "n3", "n4")}
    for _ in range(MAX_UNINDEXED):
        add_check(store, good["n2"])
    newest = checked(store, good["n2"])

    read, read_check = [], Store.check
    monkeypatch.setattr(Store, "check", lambda self, name: read.append(name) or read_check(self, name))
    assert alone["run"] in " ".join(checked(store, good["n4"])["notes"])
    assert set(read) == {newest["check"], alone["check"], store.ids("checks")[-1]}
    assert bad.run in " ".join(checked(store, good["n3"])["notes"])

    (index,) = store.files.names("index/checks")
    flip(store.full_path(f"index/checks/{index}"))
    assert bad.run in " ".join(checked(store, good["n3"])["notes"]) and problems(store) == []
    cli(store, "fleet", "clear", "n3", "--reason", "repaired")
    assert checked(store, good["n3"])["notes"] == []
