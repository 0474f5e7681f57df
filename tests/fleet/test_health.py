"""`health`: a node's present state, in each scheduler's exit codes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fleet.test_check import add_fleet, with_baseline
from tests.store.making import add_changed, add_run, cli, dated_id, flip
from trainprint.cli.main import main
from trainprint.core.places import Device, DeviceFault
from trainprint.core.verdict import Next, Verdict
from trainprint.store.records import Check, new_id
from trainprint.store.saved_states import folder_of
from trainprint.store.store import Store
from trainprint.verdicts.saved_states import PresentStates, present_state, save_check
from trainprint.verdicts.state import NodeState, node_states

FORMATS = ("text", "slurm", "nhc", "npd", "nagios")
CODES = {"sound": [0, 0, 0, 0, 0], "review": [1, 0, 0, 0, 1], "drain": [1, 1, 1, 1, 2], "unknown": [3, 0, 0, 2, 3]}
OUTCOMES = {"match": ("none", 0), "drift": ("review", 1), "inconclusive": ("retry", 3)}
OUTCOMES |= {"corrupt": ("drain", 1), "slow": ("drain", 1)}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def give(store, verdict, *, days_old=0, is_saved=True, **fields):
    action, code = OUTCOMES[verdict]
    check = Check(new_id(), datetime.now(UTC), Verdict(verdict), Next(action), code, "Why.", "job", "n1")
    # Ids of one millisecond have no order.
    while new_id()[:19] == check.check[:19]:
        pass
    check = replace(check, **{"run": dated_id(days_old), "suspects": ["n1"] if action == "drain" else []} | fields)
    store.add_check(check)
    if is_saved:
        save_check(store, check)
    return check


def state(store, *words, node="n1"):
    return cli(store, "health", "--node", node, "--json", *words).json["state"]


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [("match", "sound"), ("drift", "review"), ("corrupt", "drain"), ("slow", "drain"), ("inconclusive", "unknown")],
)
def test_each_scheduler_gets_its_own_code_and_one_short_line(store, verdict, expected):
    give(store, verdict, reason="é | long\nand \x1b[2J " * 200)
    answers = [cli(store, "health", "--node", "n1", "--format", name) for name in FORMATS]
    assert [each.code for each in answers] == CODES[expected]
    assert all(each.out.count("\n") == 1 and "\x1b" not in each.out for each in answers)
    assert len(answers[3].out.encode()) <= 80 and "|" not in answers[4].out
    assert ("warning" in answers[1].err) == (expected == "unknown")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("health --format slrum", 0),
        ("health --format=SLURM", 0),
        ("health --fromat slurm", 0),
        ("health -format nhc", 0),
        ("health format=slurm", 0),
        ("health --slurm", 0),
        ("health --format pbs", 0),
        ("health --format", 0),
        ("helth --format slurm", 0),
        ("--format slurm health", 0),
        ("health --format slurm --max-age 24hours", 0),
        ("health --format slurm --node gpu[01-02]", 0),
        ("health --format slurm --store ftp://x", 0),
        ("health --format slurm -- x", 0),
        ("health --format npd --nod n1", 2),
        ("health --format ndp", 2),
        ("health --format nagois", 3),
        ("health --format nagios --max-age 0", 3),
        ("health --maxage 1h", 3),
        ("runs --name health --limt 1", 2),
    ],
)
def test_a_typo_is_unknown_and_never_drains(store, monkeypatch, capsys, line, code):
    give(store, "corrupt")
    monkeypatch.setenv("TRAINPRINT_STORE", store.location)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    assert main(["health", "--format", "slurm"]) == 1
    capsys.readouterr()
    assert main(line.split()) == code
    assert ("unknown" in capsys.readouterr().out.lower()) == (not line.startswith("runs"))


def test_a_store_that_is_absent_or_away_is_unknown_and_is_not_created(store, tmp_path):
    assert state(store) == "unknown" and not Path(store.location).exists()
    Path(store.location).symlink_to(tmp_path / "unmounted")
    assert [cli(store, "health", "--format", name).code for name in FORMATS] == CODES["unknown"]


def test_a_store_that_hangs_is_unknown_in_time_and_nothing_slow_is_loaded(store):
    give(store, "corrupt")
    program = "import sys, trainprint.cli.main as m; m.main(sys.argv[1:]); print(*sys.modules)"
    words = ["health", "--node", "n1", "--format", "npd", "--store", store.location]
    loaded = subprocess.run(
        [sys.executable, "-c", program, *words[:3], *words[5:]], capture_output=True, text=True
    ).stdout.split()
    assert "DRAIN" in loaded and not {"torch", "pandas", "pydantic", "hydra", "prefect", "rich"} & set(loaded)
    os.mkfifo(store.full_path(f"states/all/{new_id()}.parquet"))
    impatient = program.replace("m.main", "object.__setattr__(m.health._FORMATS['npd'], 'seconds', 1); m.main")
    done = subprocess.run([sys.executable, "-c", impatient, *words], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "unknown: The store gave no answer in 1 s.\n")


def test_a_pass_goes_stale_and_a_fault_does_not(store):
    give(store, "match", days_old=2)
    assert (state(store), state(store, "--max-age", "3d"), state(store, node="n2")) == ("unknown", "sound", "unknown")
    give(store, "match", days_old=-1)
    assert state(store) == "unknown"
    give(store, "corrupt", days_old=400)
    give(store, "match")
    assert state(store) == "drain"


def test_a_drill_changes_nothing(store):
    give(store, "match")
    give(store, "corrupt", drill=True)
    assert state(store) == "sound"


def test_a_verdict_outdates_only_those_on_its_own_workload_and_device(store):
    first, second = Device("cuda:0", "H100", "a", "1"), Device("cuda:0", "H100", "b", "2")
    give(store, "inconclusive", workload_key="fp32", device=Device("cuda:0"))
    earlier = give(store, "match", workload_key="bf16", device=first)
    give(store, "slow", workload_key="bf16", device=first)
    give(store, "match", workload_key="fp32", device=first)
    give(store, "match", workload_key="bf16", device=second)
    give(store, "match", workload_key="bf16", device=first, run=earlier.run)
    give(store, "corrupt", next=Next.REVIEW, suspects=["n1", "n2"])
    assert (state(store), state(store, node="n2")) == ("drain", "review")
    assert cli(store, "fleet", "clear", "n[1-2]", "--reason", "tested").code == 0
    give(store, "inconclusive", workload_key="fp32")
    give(store, "match", workload_key="fp32", device=first)
    assert state(store) == "sound"


def test_it_follows_fleet_checks_and_clears(store):
    with_baseline(store)
    add_fleet(store, "xxxy")
    add_changed(store, {"device_fault": DeviceFault("it has an ECC error")}, node="n3", name="other")
    add_run(store, bits="x", node="n3", name="other")
    drain = cli(store, "fleet", "check", "--nodes", "n[1-5]", "--json").json["drain"]
    assert [state(store, node=f"n{n}") for n in (3, 4, 5)] == ["drain", "drain", "unknown"] and drain == ["n3", "n4"]
    cli(store, "fleet", "clear", "n4", "--reason", "repaired")
    assert state(store, node="n4") == "unknown"
    assert cli(store, "check", add_run(store, bits="x", node="n4").run).code == 0
    assert state(store, node="n4") == "sound"


def test_it_reads_no_verdict_and_writes_nothing(store):
    give(store, "corrupt")
    shutil.rmtree(store.full_path("checks"))
    before = store.files.walk("")
    assert (state(store), store.files.walk("")) == ("drain", before)
    assert cli(store, "fleet", "clear", "n1", "--reason", "repaired").code == 0
    assert state(store) == "unknown"


def test_an_older_releases_faults_are_found(store):
    give(store, "corrupt", is_saved=False)
    assert state(store) == "drain"
    give(store, "match", node="n2")
    assert state(store) == "drain"
    give(store, "corrupt", is_saved=False, node="n2", suspects=["n2"])
    give(store, "match", node="n2")
    assert state(store, node="n2") == "drain"


def test_damage_hides_no_fault_and_passes_no_node(store):
    fault = give(store, "corrupt")
    give(store, "match")
    for path in Path(store.location).glob("states/*/*.parquet"):
        flip(path)
    assert state(store) == "drain"
    flip(store.full_path(f"checks/{fault.check}.parquet"))
    give(store, "match")
    assert state(store) == "unknown"
    flip(store.full_path(f"checks/{fault.check}.parquet"))
    give(store, "match")
    cli(store, "fleet", "check")
    assert state(store) == "drain" and "states" not in cli(store, "verify").out


def test_the_states_of_all_nodes_are_those_of_each_through_every_change(store):
    reader = PresentStates(store)

    def standing():
        states = reader.read([])
        for node in ("n1", "n2"):
            together, alone = states.get(node, NodeState()), present_state(store, node, [])
            assert (together.open_faults, together.latest) == (alone.open_faults, alone.latest)
        return {node: state.present and state.present.verdict for node, state in states.items()}

    assert standing() == {}
    give(store, "corrupt", is_saved=False)
    assert standing() == {"n1": "corrupt"}
    give(store, "match", node="n2")
    assert standing() == {"n1": "corrupt", "n2": "match"}
    give(store, "corrupt", node="n2", suspects=["n2"])
    cli(store, "fleet", "clear", "n1", "--reason", "repaired")
    assert standing() == {"n1": None, "n2": "corrupt"}
    for folder in (folder_of("n2"), "states/all"):
        flip(next(Path(store.full_path(folder)).glob("*.parquet")))
        assert standing() == {"n1": None, "n2": "corrupt"}


def test_writers_at_once_lose_no_verdict(store):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: give(store, "match", name=f"job{number}"), range(24)))
    assert len(present_state(store, "n1", []).latest) == 24


DEVICES = [Device(), Device("cuda:0"), Device("cuda:0", "H100", "a"), Device("cuda:0", "H100", "b")]
EVENTS = st.tuples(st.sampled_from([*OUTCOMES, "clear"]), st.sampled_from(DEVICES), st.sampled_from([None, "a", "b"]))


@settings(max_examples=12)
@given(st.lists(EVENTS, min_size=1, max_size=8))
def test_the_saved_state_is_that_of_the_whole_history(tmp_path_factory, events):
    store = Store(tmp_path_factory.mktemp("store"))
    give(store, "match")
    for verdict, device, key in events:
        if verdict == "clear":
            cli(store, "fleet", "clear", "n1", "--reason", "repaired")
        else:
            give(store, verdict, device=device, workload_key=key)
    saved, whole = present_state(store, "n1", []), node_states(store, [])["n1"]
    assert (saved.open_faults, saved.latest) == (whole.open_faults, whole.latest)
