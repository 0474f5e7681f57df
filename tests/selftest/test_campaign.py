"""The campaign passes on the real detector, and fails on a broken one."""

import random
from itertools import islice, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainprint.comparison import first_difference as divergence
from trainprint.digests.value import Location
from trainprint.flows.configure import configure
from trainprint.recorder.recorder import Recorder
from trainprint.selftest import faults
from trainprint.selftest.campaign import trials
from trainprint.selftest.faults import Fault, draw_faults, overrides_of
from trainprint.selftest.injector import damaged
from trainprint.selftest.oracle import Row, Truth, first_change
from trainprint.selftest.rivals import rivals_steps
from trainprint.selftest.score import Score


def test_the_command_reaches_its_goals_and_leaves_nothing(cli):
    result = cli("selftest", "device=cpu", "--faults", 24, "--seed", 1)
    scores = result.json
    assert (result.code, scores["failures"]) == (0, [])
    counts = scores["counts"]
    assert counts["changed_no_bit"] + counts["masked"] + counts["visible"] == counts["clean"] == 24
    assert set(scores["by"]["model"]) == set(faults.MODELS)
    assert [(case["verdict"], case["recurrence"]) for case in scores["flow"]] == [("corrupt", "transient")]
    assert not cli.store.exists()


@pytest.mark.parametrize("words", [["--faults", "3"], ["--seed", "x"], ["steps=9"], ["device=all"]])
def test_bad_usage_is_refused(cli, words):
    assert cli("selftest", *words).code == 2


def blind_to_gradients(monkeypatch):
    monkeypatch.setattr(Recorder, "add_gradients", lambda *_: None)


def unable_to_locate(monkeypatch):
    monkeypatch.setattr(divergence, "locate", lambda *_: Location())


def noisy(monkeypatch):
    noise = random.Random(0)
    monkeypatch.setattr(
        Recorder, "add_output", lambda r, name, _: r.add("activation", name, torch.tensor(noise.random()))
    )


@pytest.mark.parametrize(
    ("damage", "goal"),
    [(blind_to_gradients, "placed_to_the_bit"), (unable_to_locate, "placed_to_the_bit"), (noisy, "no_false_alarm")],
)
def test_a_broken_detector_fails(damage, goal, monkeypatch):
    damage(monkeypatch)
    scores = small_campaign(monkeypatch)
    assert (scores["exit_code"], scores["goals"][goal]) == (1, False)
    assert scores["failures"]


def test_a_detector_that_notices_a_step_late_fails(monkeypatch):
    def nothing(recorder, block, kind, named):
        """Weights, gradients and optimizer state go unrecorded."""

    monkeypatch.setattr(Recorder, "_add_many", nothing)
    assert not small_campaign(monkeypatch)["goals"]["caught_at_its_step"]


def test_the_same_campaign_passes_unbroken_unless_a_verdict_is_wrong(monkeypatch):
    assert small_campaign(monkeypatch)["exit_code"] == 0
    blamed = [{"case": "other data", "is_fault": False, "right": False}]
    assert not small_campaign(monkeypatch, blamed)["goals"]["no_false_alarm"]
    assert not any(Score([]).to_json([])["goals"].values())


def small_campaign(monkeypatch, flow=()):
    planted = [("lstm", "fp32", Fault(site, "bit", "once", [2], 21, 5)) for site in ("gradient", "forward", "weight")]
    monkeypatch.setattr("trainprint.selftest.campaign.draw_faults", lambda seed: planted)
    return Score(trials({"lstm": configure([*overrides_of("lstm"), "device=cpu"])}, 0, 3)).to_json(flow)


def test_a_large_campaign_is_seeded_and_covers_every_bit_and_kind():
    drawn = list(islice(draw_faults(0), 3024))
    assert drawn[:50] == list(islice(draw_faults(0), 50)) != list(islice(draw_faults(1), 50))
    flips = {(fault.site, precision, fault.bit % 32) for _, precision, fault in drawn if fault.pattern == "bit"}
    assert flips == set(product(faults.SITES, faults.PRECISIONS, range(32)))
    assert {(fault.site, fault.pattern) for *_, fault in drawn} == set(product(faults.SITES, faults.PATTERNS))
    assert {fault.steps[0] for *_, fault in drawn if fault.timing == "once"} == {1, 2, 3}


def row(bits):
    return Row(1, "weight", "w", torch.float32, bits.shape, bits.tobytes())


@given(st.integers(0, 2**32), st.integers(0, 31))
def test_the_oracle_places_a_flip_and_no_pair_and_a_pair_blinds_the_xor_hash(seed, bit):
    clean = np.random.default_rng(seed).uniform(1, 2, (5, 7)).astype("f4").view("u4")
    one, two = (damaged(clean, Fault("", kind, "", [], bit, 0), 32, random.Random(seed)) for kind in ("bit", "pair"))
    (place,) = np.argwhere(one != clean).tolist()
    assert first_change([row(clean)], [row(one)]) == Truth(1, "weight", "w", place, bit)
    assert first_change([row(clean)], [row(two)]) == Truth(1, "weight", "w")
    assert first_change([row(clean)], [row(clean.copy())]) is None
    if bit < 23:
        assert [rivals_steps([row(clean)], [row(each)])["hash_tensor"] for each in (one, two)] == [1, None]
