"""`device=all` and faulty GPUs. NVIDIA's real Python binding runs against a stand-in for the driver's library."""

import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.store.making import cli, sealed_run
from tests.support import SMALL, program
from trainprint.core.places import Device
from trainprint.fleet import pci_bus
from trainprint.fleet.devices import NodeDevices
from trainprint.flows.configure import configure
from trainprint.launch import gpu_queries, processes
from trainprint.launch.gpu_queries import VISIBILITY_VARIABLES
from trainprint.store.baselines import promote
from trainprint.store.store import Store
from trainprint.verdicts.state import node_states

STAND_INS = Path(__file__).parent / "stand_ins"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = [program("cc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", STAND_INS / "nvml.c"]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture
def install(library, tmp_path, monkeypatch):
    """Takes a state for each card. The driver omits one that is `unlisted`, and the bus too one that is `absent`."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library))
    monkeypatch.setenv("PYTHONPATH", f"{STAND_INS}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setenv("TEST_GPUS", str(tmp_path / "gpus"))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    monkeypatch.setattr(pci_bus, "PCI_DEVICES", tmp_path / "pci")

    def install(*states, first_bus=0, **variables):
        for name in (*VISIBILITY_VARIABLES, "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        shutil.rmtree(tmp_path / "pci", ignore_errors=True)
        (tmp_path / "pci/0000:ff:00.0").mkdir(parents=True)
        cards = dict(enumerate(states, first_bus))
        for bus in (bus for bus, state in cards.items() if state != "absent"):
            (folder := tmp_path / f"pci/0000:{bus:02x}:00.0").mkdir()
            (folder / "vendor").write_text("0x10de\n")
            (folder / "device").write_text("0x2330\n")
            (folder / "config").write_bytes((b"\xff" if cards[bus] in ("lost", "silent") else b"\x10") * 64)
        listed = (f"{bus} {state}\n" for bus, state in cards.items() if state not in ("unlisted", "absent", "silent"))
        (tmp_path / "gpus").write_text("".join(listed))

    return install


def outcomes(store, *overrides):
    """Say of each job, by its card's UUID where that is known, whether it `trains`, or `drains`, or why it waits."""
    devices, found = NodeDevices(store), {}
    for job in devices.jobs_for(configure(["node=n1", *(overrides or ["device=all"])])):
        if run := devices.record_if_unavailable(job):
            found[run.device.uuid or run.device.name] = "drains" if run.device_fault else run.error
        else:
            found[job.needed[0].uuid if job.needed else job.settings.device] = "trains"
    return found


def test_busy_cards_are_left_alone(store, install):
    install("idle", "consumer", "numa", "busy", "full")
    found = outcomes(store)
    assert [found[f"card{bus}"] for bus in range(3)] == ["trains"] * 3
    assert "process 4242" in found["card3"] and "70,000 MiB" in found["card4"]
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize("state", ["lost", "falls", "ecc", "remap", "hangs", "absent", "silent"])
def test_a_faulty_card_drains_and_the_others_are_still_checked(store, install, monkeypatch, state):
    install("idle", "idle", "idle")
    assert set(outcomes(store).values()) == {"trains"}
    monkeypatch.setattr(gpu_queries, "DRIVER_SECONDS", 1.5)
    install("idle", state, "idle")
    assert outcomes(store) == {"card0": "trains", "card1": "drains", "card2": "trains"}


def test_a_lost_card_drains_without_an_inventory_and_in_a_fleets_ordinary_job(store, install):
    install("idle", "lost")
    assert outcomes(store, "device=auto") == {"card0": "trains", "GPU 1": "drains"}
    install("ecc", "idle")
    assert outcomes(store, "device=auto") == {"card0": "drains"}
    assert outcomes(store, "device=cpu") == {"cpu": "trains"}


def test_a_driver_that_hangs_drains_in_bounded_time(store, install, monkeypatch):
    monkeypatch.setattr(gpu_queries, "DRIVER_SECONDS", 0.5)
    install("hangs-the-driver")
    done = cli(store, "run", "device=all", "orchestrator=none", "node=n1", "--json")
    (job,) = done.json["jobs"]
    assert (done.code, job["verdict"], job["next"], job["suspects"]) == (1, "corrupt", "drain", ["n1"])
    assert "driver hangs" in job["reason"]


@pytest.mark.parametrize(
    ("states", "words"),
    [
        (("idle", "mismatch"), "version mismatch"),
        (("idle", "not-in-torch"), "hidden from torch"),
        (("idle", "unlisted"), "not shown by the driver"),
    ],
)
def test_what_software_can_cause_neither_passes_nor_drains(store, install, states, words):
    install(*states)
    found = list(outcomes(store).values())
    assert words in found[-1] and "drains" not in found


@pytest.mark.parametrize(
    ("states", "variables"),
    [
        (("idle",) * 4, {"CUDA_VISIBLE_DEVICES": "1,GPU-card3"}),
        (("unlisted", "idle", "unlisted", "idle"), {"CUDA_VISIBLE_DEVICES": "0,1"}),
        (("forbidden", "idle", "forbidden", "idle"), {"SLURM_JOB_ID": "7"}),
        (("unlisted", "idle", "unlisted", "idle"), {"KUBERNETES_SERVICE_HOST": "api"}),
    ],
)
def test_a_job_with_some_of_the_cards_misses_none(store, install, capsys, states, variables):
    install(*["idle"] * 4)
    outcomes(store)
    install(*states, **variables)
    assert outcomes(store) == {"card1": "trains", "card3": "trains"}
    assert "given 2 of the node's 4 GPUs" in capsys.readouterr().err


def test_another_machine_under_the_same_name_is_not_drained(store, install):
    install("idle", "idle")
    outcomes(store)
    install("idle", first_bus=8)
    assert "drains" not in outcomes(store).values()
    install("idle", "idle", first_bus=8)
    assert outcomes(store) == {"card8": "trains", "card9": "trains"}
    install("idle", "absent", first_bus=8)
    assert outcomes(store) == {"card8": "trains", "card9": "drains"}


def test_the_first_releases_inventory_still_counts(store, install):
    install("idle", "idle")
    outcomes(store)
    (path,) = Path(store.location).glob("devices/*/0002.json")
    cards = [{"name": f"cuda:{n}", "uuid": f"GPU-card{n}", "pci": f"00000000:0{n}:00.0", "used_mib": 0} for n in (0, 1)]
    assert json.loads(path.read_text())[0].keys() == cards[0].keys()
    path.write_text(json.dumps(cards))
    install("absent", "idle")
    assert outcomes(store) == {"card1": "trains", "card0": "drains"}


def test_cards_without_nvml_are_all_checked(store, install, monkeypatch, tmp_path):
    install("idle", "idle", "idle")
    monkeypatch.delenv("LD_LIBRARY_PATH")
    if gpu_queries.list_gpus("nvml"):
        pytest.skip("NVIDIA's driver is installed")
    (tmp_path / "pci/0000:01:00.0/mem_info_vram_used").write_text(f"{5 << 30}\n")
    found = outcomes(store)
    assert (found["card0"], "5,120 MiB" in found["card1"], found["card2"]) == ("trains", True, "trains")
    install("idle", "idle", "absent", ROCR_VISIBLE_DEVICES="1")
    assert outcomes(store) == {"card1": "trains", "card2": "drains"}


def test_a_node_that_never_had_a_gpu_has_one_job(store, install):
    install()
    assert outcomes(store) == {"auto": "trains"}


def test_a_lost_card_outdates_its_own_pass_until_the_node_is_cleared(store, install):
    install("idle", "idle")
    for job in NodeDevices(store).jobs_for(configure(["device=all", "node=n1"])):
        run = replace(sealed_run(store, node="n1"), workload=job.settings.identity(), device=job.needed[0].device)
        store.add_run(run)
    promote(store, run, "trusted")
    assert cli(store, "fleet", "check").code == 0
    install("absent", "idle")
    outcomes(store)
    rows = cli(store, "fleet", "check", "--json").json["nodes"]
    assert [(row["device"]["uuid"], row["next"]) for row in rows] == [("card0", "drain"), ("card1", "none")]
    assert cli(store, "fleet", "clear", "n1", "--reason", "one card taken out").code == 0
    assert outcomes(store) == {"card1": "trains"}


def test_a_pass_on_one_card_says_nothing_of_another_that_had_its_name(store):
    def add(bits, uuid):
        store.add_run(run := replace(sealed_run(store, bits=bits), device=Device("cuda:0", "H100", uuid, uuid)))
        return run

    promote(store, add(0, "a"), "trusted")
    store.add_run(replace(sealed_run(store), status="crashed", fingerprint=None, ranks=[], device=Device("cuda:0")))
    store.add_run(replace(add(0, "b"), run=sealed_run(store).run, status="unavailable", fingerprint=None, ranks=[]))
    add(0, "a")
    rows = cli(store, "fleet", "check", "--json").json["nodes"]
    assert [(row["device"]["uuid"], row["verdict"]) for row in rows] == [("b", "inconclusive"), ("a", "match")]
    assert node_states(store, [])["node"].present.verdict == "inconclusive"


@pytest.mark.parametrize("command", ["run", "record"])
def test_the_commands_leave_busy_devices_alone(store, install, command):
    install("full", "busy")
    done = cli(store, command, "device=all", "orchestrator=none", "--json")
    assert (done.code, [job["overrides"] for job in done.json["jobs"]]) == (3, [["device=cuda:0"], ["device=cuda:1"]])
    assert [store.run(run_id).status for run_id in store.ids("runs")] == ["unavailable"] * 2


@pytest.mark.parametrize(("state", "action"), [("lost", "drain"), ("ecc", "retry"), ("idle", "retry")])
def test_a_crash_drains_only_where_a_card_explains_it(cli, script, install, state, action):
    install("idle", state)
    assert cli("run", "orchestrator=none", *script("raise SystemExit(1)")).json["next"] == action


@pytest.mark.real_start
@pytest.mark.parametrize(
    ("waits_for_a_file_system", "outcome", "words"),
    [(False, ("corrupt", "drain"), "SIGKILL"), (True, ("inconclusive", "retry"), "took no step")],
)
def test_a_process_that_outlives_sigkill_is_abandoned_and_drains_unless_a_file_system_holds_it(
    cli, monkeypatch, script, waits_for_a_file_system, outcome, words
):
    stuck_script = script(
        "import time, torch\n"
        "import trainprint.recorder.recorder as recorder\n"
        "from trainprint.core.places import Device\n"
        "recorder.describe_device = lambda device: Device('cuda:0', 'H100', 'card0')\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "model(torch.ones(2)).sum().backward()\n"
        "optimizer.step()\n"
        "print('stuck', flush=True)\n"
        "time.sleep(300)\n"
    )
    spared = set()
    wait = processes.Launch.wait

    def hang_once_stuck(launch, seconds):
        if b"stuck" in (launch._folder / launch.log).read_bytes():
            return processes.Ending("timed_out", "took no step")
        return wait(launch, seconds)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(processes.Launch, "wait", hang_once_stuck)
    monkeypatch.setattr(psutil.Process, "send_signal", lambda process, number: spared.add(process.pid))
    monkeypatch.setattr(os, "killpg", lambda pid, number: None)
    monkeypatch.setattr(processes, "STUCK_SECONDS", 0.2)
    # The script only sleeps, so the pattern decides whether its wait counts as one for a file system.
    monkeypatch.setattr(processes, "_FILE_SYSTEM_WAIT", re.compile("." if waits_for_a_file_system else "no such wait"))
    monkeypatch.setattr("trainprint.launch.launchers.SCRIPT_GRACE_SECONDS", 0.1)
    started = time.monotonic()
    try:
        done = cli("run", SMALL[0], *stuck_script)
    finally:
        for pid in spared:
            os.kill(pid, 9)
    assert words in done.json["reason"] and (done.json["verdict"], done.json["next"]) == outcome
    assert time.monotonic() - started < 120
