"""`device=all`, against a stand-in for nvidia-smi."""

import os
from dataclasses import replace

import pytest

from tests.store.making import cli, sealed_run
from trainprint.core.places import Device
from trainprint.fleet.devices import on_each_device, record_if_device_unavailable
from trainprint.flows.configure import configure
from trainprint.store.baselines import promote
from trainprint.store.store import Store

PROGRAM = """#!/bin/sh
case $1 in --query-gpu=*) cat "$0.gpus" ;; *) cat "$0.apps" ;; esac
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(PROGRAM)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(used_mib, apps=""):
        rows = (f"{n}, GPU-{name}, 0000:0{n}:00.0, {used}\n" for n, (name, used) in enumerate(used_mib.items()))
        (tmp_path / "nvidia-smi.gpus").write_text("".join(rows))
        (tmp_path / "nvidia-smi.apps").write_text(apps)

    return install


def obstacles(store):
    jobs = on_each_device(store, configure(["device=all", "node=n1"]))
    return {job.device: getattr(record_if_device_unavailable(store, job), "error", None) for job in jobs}


def test_free_busy_and_lost_devices(store, install, monkeypatch, tmp_path):
    install({"a": 3, "b": "[N/A]", "c": 0})
    assert obstacles(store) == {"cuda:0": None, "cuda:1": None, "cuda:2": None}
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    install({"a": 3, "c": 0}, apps="GPU-c, 4242\n")
    found = obstacles(store)
    assert (found["cuda:0"], "process 4242" in found["cuda:1"], "Gone: GPU-b" in found["cuda:2"]) == (None, True, True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-a")
    assert ["busy" in str(error) for error in obstacles(store).values()] == [True, False, False]
    (tmp_path / "nvidia-smi.gpus").unlink()
    assert ["nvidia-smi fails" in error for error in obstacles(store).values()] == [True] * 3


def test_a_lost_device_outdates_its_pass_until_the_node_is_cleared(store, install):
    install({"a": 0, "b": 0})
    for job in on_each_device(store, configure(["device=all", "node=n1"])):
        run = replace(sealed_run(store, node="n1"), workload=job.identity(), device=Device(job.device))
        store.add_run(run)
    promote(store, run, "trusted")
    assert cli(store, "fleet", "check").code == 0
    install({"a": 0})
    obstacles(store)
    rows = cli(store, "fleet", "check", "--json").json["nodes"]
    assert [(row["device"]["name"], row["verdict"]) for row in rows][:1] == [("cuda:1", "inconclusive")]
    assert cli(store, "fleet", "clear", "n1", "--reason", "one card taken out").code == 0
    assert obstacles(store) == {"cuda:0": None}


@pytest.mark.parametrize("command", ["run", "record"])
def test_the_commands_leave_busy_devices_alone(store, install, command):
    install({"a": 70_000, "b": 0}, apps="GPU-b, 7\n")
    done = cli(store, command, "device=all", "orchestrator=none", "--json")
    assert (done.code, [job["overrides"] for job in done.json["jobs"]]) == (3, [["device=cuda:0"], ["device=cuda:1"]])
    assert [store.run(run_id).status for run_id in store.ids("runs")] == ["unavailable"] * 2


def test_a_node_that_never_had_a_gpu_has_one_job(store, install):
    install({})
    assert obstacles(store) == {"auto": None}
