"""A run that shows by itself that its device is faulty."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tests.fleet.test_check import add_fleet, check, with_baseline
from tests.store import making
from tests.support import ROOT
from trainprint.core.places import Device, DeviceFault
from trainprint.core.platform import Platform
from trainprint.ingest.runs import ingest_run
from trainprint.recorder.sink import Summary
from trainprint.recorder.spool import Spool
from trainprint.store.baselines import all_baselines
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store

LOST = DeviceFault("it has fallen off the bus")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def never_started(store, **fields):
    workload = making.sealed_run(store).workload
    return Run(new_id(), "job", "n4", datetime.now(UTC), "unavailable", workload, Platform(), **fields)


def test_the_error_drains_a_node_that_has_no_baseline(cli, monkeypatch):
    monkeypatch.setenv("QUIRK", "fault")
    result = cli("run", "--config-dir", ROOT / "tests/flows/conf", "workload=quirky", "orchestrator=none", "node=n1")
    verdict = result.json
    assert (result.code, verdict["verdict"], verdict["next"], verdict["suspects"]) == (1, "corrupt", "drain", ["n1"])
    assert "uncorrectable ECC" in verdict["reason"] and verdict["device"]["name"] == "cpu"
    assert verdict["rerun"] is None and not all_baselines(Store(cli.store))[0]


@pytest.mark.parametrize("faulted", [False, True])
def test_a_complete_run_with_the_bits_of_the_majority_stays_drained_until_it_is_cleared(store, faulted):
    with_baseline(store)
    run = making.add_changed(store, {"device_fault": LOST, "faulted": faulted}, bits="x", node="n4")
    assert making.cli(store, "check", run.run).code == 1
    assert making.cli(store, "baseline", "promote", run.run).code == 2
    add_fleet(store, "xxxx")
    assert check(store)["drain"] == check(store)["drain"] == ["n4"]
    making.cli(store, "fleet", "clear", "n4", "--reason", "The card was replaced.")
    assert check(store)["drain"] == []


def test_the_parent_can_report_a_run_that_never_started(store):
    with_baseline(store)
    add_fleet(store, "xxx")
    store.add_run(run := never_started(store, device=Device("cuda:3"), device_fault=LOST))
    rows = check(store)["nodes"]
    assert [(row["node"], row["verdict"]) for row in rows] == [("n4", "corrupt")] + [(f"n{n}", "match") for n in "123"]
    alone = making.cli(store, "check", run.run, "--json").json
    assert (alone["next"], alone["device"], alone["changes"]) == ("drain", {"name": "cuda:3"}, {})


def test_only_the_hosts_of_the_faulty_ranks_are_drained(store, tmp_path):
    for rank, fault in enumerate([None, "an ECC error", "a hung driver"]):
        (spool := Spool(tmp_path)).save(
            Summary(rank, 3, None, f"h{rank}", device_fault=fault, device={"name": f"d{rank}"})
        )
        spool.close()
    store.add_run(run := ingest_run(store, tmp_path, replace(never_started(store), node="h0"), warmup=0))
    verdict = making.verdict_on(store, run)
    assert (verdict.next, verdict.suspects, verdict.node, verdict.device.name) == ("drain", ["h1", "h2"], "h1", "d1")
    assert "Rank 1 on h1: an ECC error. Rank 2 on h2: a hung driver." in verdict.reason
