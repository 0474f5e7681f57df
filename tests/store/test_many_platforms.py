"""A workload with many platforms stores only what each move changed."""

import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.store.making import add_run, cli, flip, verdict_on
from trainprint.core.errors import DamagedFileError
from trainprint.core.platform import Platform
from trainprint.store import move_files, parquet
from trainprint.store.baselines import Baselines, move_path, promote
from trainprint.store.history import moves, roll_back
from trainprint.store.records import Baseline
from trainprint.store.store import Store


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(move_files, "MAX_WHOLE_PLATFORMS", 2)


def inherit(store, run, platforms):
    for torch in platforms:
        state, platform = Baselines.of(store, run.workload), Platform(run.platform, torch=str(torch))
        assert state.move(run, platform, action="inherit", provisional=True, reason="")
    return run.workload.key


def by_number(baselines):
    return sorted(baselines, key=lambda each: each.number)


@pytest.mark.parametrize("seed", range(3))
def test_every_state_reads_back_as_it_was_published(store, monkeypatch, seed):
    chance, runs = random.Random(seed), [add_run(store, bits=bits) for bits in range(3)]
    key, published, publish = runs[0].workload.key, {0: []}, Baselines.publish

    def noted(self, state):
        published[self.number + 1] = by_number(row for row in state if row.action != "rollback")
        return publish(self, state)

    monkeypatch.setattr(Baselines, "publish", noted)
    for number in range(1, 40):
        if number > 5 and chance.random() < 0.15:
            roll_back(store, key, "", to=chance.randrange(number - 1))
            continue
        platform = Platform(torch=str(chance.randrange(12)))
        state = Baselines.at(store, key)
        state.move(chance.choice(runs), platform, action="promote", provisional=chance.random() < 0.7, reason="")
    assert {number: by_number(Baselines.at(store, key, number).current) for number in published} == published
    assert [move.number for move in moves(store, key, [])] == list(range(1, 40)) and cli(store, "verify").code == 0


def test_each_baseline_is_written_only_a_few_times_and_an_earlier_release_refuses_the_changes(store):
    key = inherit(store, add_run(store), range(63))
    assert sum(len(store.read_records(move_path(key, number), Baseline)) for number in range(1, 64)) == 63 * 3 + 3
    with pytest.raises(parquet.NewerFormatError):
        store.read_table(move_path(key, 63))


def test_an_archive_holds_them_all_in_the_first_format(store, tmp_path):
    key = inherit(store, add_run(store), range(7))
    for name in ("a.zip", "b.zip"):
        assert cli(store, "export", "-o", tmp_path / name).code == 0
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()
    assert b"trainprint-format=2" not in (tmp_path / "a.zip").read_bytes()
    assert cli(other := Store(tmp_path / "other"), "import", tmp_path / "a.zip").code == 0
    assert sorted(each.platform["torch"] for each in Baselines.at(other, key).current) == list("0123456")


@pytest.mark.parametrize("harm", [flip, os.remove])
def test_a_harmed_earlier_move_passes_no_run_until_one_is_promoted(store, harm):
    key = inherit(store, add_run(store), range(7))
    harm(store.full_path(move_path(key, 6)))
    check = verdict_on(store, run := add_run(store, node="second"))
    assert check.verdict == "inconclusive" and move_path(key, 6) in check.reason and cli(store, "verify").code == 3
    promote(store, run, "")
    assert verdict_on(store, add_run(store)).verdict == "match"


def test_changes_never_apply_to_another_move_of_the_same_number(store):
    key = inherit(store, run := add_run(store), range(5))
    lost = Path(store.full_path(move_path(key, 5))).read_bytes()
    for number in (4, 5):
        store.files.delete(move_path(key, number))
    promote(store, replace(run, platform=Platform(torch="new")), "")
    store.files.create(move_path(key, 5), lost)
    with pytest.raises(DamagedFileError, match="follows another move 4"):
        Baselines.at(store, key)
