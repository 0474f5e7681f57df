"""The probe as a workload: from the command to the verdict, alone and in a fleet."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch

from benchmarks.probe_faults import Fault, FaultyProducts, stuck
from tests.fleet.test_check import add_fleet, check
from tests.probe.test_wrong_answers import CASES, Replacing, aten, by_fft, in_bf16
from tests.store import making
from trainprint.cli.main import main
from trainprint.core.places import Device
from trainprint.core.platform import Platform
from trainprint.core.probe_result import ProbeError, ProbeResult
from trainprint.flows.configure import configure
from trainprint.ingest.runs import ingest_run
from trainprint.launch.plans import make_plan
from trainprint.probe import hardware
from trainprint.recorder.sink import Summary
from trainprint.recorder.spool import Spool
from trainprint.store.baselines import all_baselines, promote
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store
from trainprint.training import probing
from trainprint.training.parallelism import Parallelism
from trainprint.verdicts.state import node_states

QUICK = "workload.seconds=0"
LANE = Fault("", torch.float32, stuck(4, 1, lane=3))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def probe_here(store, tmp_path_factory, monkeypatch):
    """Run a few of the cases in this process, where a test can plant a fault beneath them."""
    names = ("product fp32 square", "product fp32 widest operands", "product tf32 square", "convolution fp32 forward")
    monkeypatch.setattr(probing, "cases_for", lambda device: [CASES[name] for name in names])
    monkeypatch.setitem(hardware.PROVEN_FAMILIES, hardware.family_of(torch.device("cpu")), "")

    def run(node="n1", *overrides):
        settings, folder = configure(["workload=probe", QUICK, *overrides]), tmp_path_factory.mktemp("job")
        plan = make_plan(settings, folder, is_rerun=False, remedies=(), operators=None)
        job = probing.Probing(settings, plan, Parallelism())
        job.run(recorder := job.build_recorder(Spool(folder)))
        recorder.close("complete")
        draft = Run(new_id(), "probe", node, datetime.now(UTC), "complete", settings.identity(), Platform())
        store.add_run(made := ingest_run(store, folder, replace(draft, faulted=bool(plan.fault)), warmup=0))
        return made

    return run


def test_a_healthy_node_matches_with_no_baseline_and_can_be_soaked(cli):
    result = cli("probe", QUICK, "duration=0.1s")
    verdict, store = result.json, Store(cli.store)
    assert (result.code, verdict["verdict"], verdict["baseline"], verdict["rerun"]) == (0, "match", None, None)
    assert verdict["notes"] == ["Skipped, since the device has no tf32: 14 cases."]
    assert (verdict["soak"]["runs"], verdict["soak"]["differed"]) == (2, 0)
    assert set(store.run(verdict["run"]).probe.exact) == {name for name in CASES if "tf32" not in name}
    assert not all_baselines(store)[0] and cli("baseline", "promote", verdict["run"]).code == 2
    checked = cli("check", verdict["run"], "check.max_slowdown=0.1").json
    assert checked["verdict"] == "match" and checked["notes"][-1].startswith("Speed was not compared")


def test_a_drill_on_three_ranks_names_the_link_and_does_not_stand(cli):
    fault = ("fault.step=1", "fault.rank=2", "fault.tensor=collective int64 all-to-all", "fault.index=[1,0,7]")
    verdict = cli("probe", QUICK, "engine.ranks=3", *fault).json
    assert (verdict["verdict"], verdict["next"], verdict["drill"]) == ("corrupt", "drain", True)
    assert "came wrong from rank 1 on" in verdict["reason"] and "to rank 2 on" in verdict["reason"]
    assert "collective bf16 all-reduce" in Store(cli.store).run(verdict["run"]).probe.exact
    assert not any(state.open_faults for state in node_states(Store(cli.store), []).values())


@pytest.mark.parametrize("word", ["workload=lstm", "calibrate=true", "engine=ps", "epochs=2", "workload.second=1"])
def test_what_the_probe_cannot_do_is_refused(cli, word):
    result = cli("probe", word)
    assert result.code == 2 and word.split("=")[0] in result.err


def test_a_fault_is_named_with_its_script_and_drains_one_node_of_a_fleet(store, probe_here):
    healthy = [probe_here("n1"), probe_here("n2")]
    with FaultyProducts(LANE):
        verdict = making.verdict_on(store, probe_here("n3"))
    assert healthy[0].probe.seed != healthy[1].probe.seed
    assert (verdict.verdict, verdict.next, verdict.suspects, verdict.drill) == ("corrupt", "drain", ["n3"], False)
    assert (verdict.divergence.tensor, verdict.divergence.bit) == ("product fp32 square", 4)
    assert "the column is 3 modulo 32" in verdict.reason
    (script,) = (note.rpartition(" ")[2] for note in verdict.notes if "needs only torch" in note)
    exec(Path(script).read_text(), saved := {"__name__": "saved"})
    with FaultyProducts(LANE):
        assert saved["main"]("cpu", "1") == 1
    probe_here("n3")
    rows = {row["node"]: row["verdict"] for row in check(store)["nodes"]}
    assert rows == {"n1": "match", "n2": "match", "n3": "corrupt"} and not all_baselines(store)[0]


def test_a_stored_run_lists_its_cases_and_needs_no_explaining(store, probe_here, tmp_path, capsys):
    with FaultyProducts(LANE):
        words = [probe_here().run, "--store", str(tmp_path / "store")]
    assert main(["show", *words]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "convolution fp32 forward: exact" in shown and "product tf32 square: skipped, since" in shown
    assert "product fp32 square: WRONG (follows a position)" in shown
    assert main(["explain", *words]) == 2 and "trainprint show" in capsys.readouterr().err


def test_every_inexact_case_is_listed(store, probe_here):
    names = [name for name in CASES if name.startswith("convolution")]
    run = replace(probe_here(), probe=ProbeResult(0, ["sum fp32 rows"], dict.fromkeys(names, "it is inexact")))
    assert making.verdict_on(store, run).notes[-1] == f"Skipped, since it is inexact: {', '.join(names)}."


def test_a_drill_does_not_hide_a_real_fault(store, probe_here):
    with FaultyProducts(LANE):
        assert not making.verdict_on(store, probe_here("n1", "fault.step=1")).drill


def test_a_steady_error_drains_only_where_the_probe_is_proven(store, probe_here, monkeypatch):
    with FaultyProducts(Fault("", torch.float32, stuck(9, 0))):
        assert making.verdict_on(store, probe_here()).next == "drain"
        monkeypatch.setattr(hardware, "PROVEN_FAMILIES", {})
        verdict = making.verdict_on(store, probe_here())
    assert (verdict.verdict, verdict.next) == ("inconclusive", "review") and "has not yet passed" in verdict.reason
    with FaultyProducts(LANE):
        assert making.verdict_on(store, probe_here()).next == "drain"


def test_inexact_algorithms_drain_nothing(store, probe_here):
    with Replacing(aten.convolution.default, by_fft):
        verdict = making.verdict_on(store, probe_here())
    assert verdict.verdict == "match" and "inexact by design: convolution fp32 forward." in verdict.notes[-1]
    with Replacing(aten.mm.default, in_bf16):
        verdict = making.verdict_on(store, probe_here())
    assert verdict.verdict == "inconclusive" and "as small as rounding" in verdict.reason


def test_a_failed_probe_is_evidence_against_a_script_that_drifts(store, probe_here):
    promote(store, making.add_run(store, name="script", bits="x", days_old=9, is_script=True), "")
    (odd,) = add_fleet(store, "y", name="script", is_script=True)
    with FaultyProducts(LANE):
        failed = probe_here(odd.node)
    # The script's allocation gave the same card another number.
    card = Device("cuda:3", "H100", "GPU-a")
    odd = replace(odd, device=replace(card, name="cuda:0"))
    assert making.verdict_on(store, odd).next == "review"
    store.add_check(replace(making.verdict_on(store, failed), device=card))
    assert making.verdict_on(store, odd).next == "drain"
    assert making.verdict_on(store, replace(odd, device=replace(card, uuid="GPU-b"))).next == "review"


@pytest.mark.parametrize(
    ("case", "wrong", "suspects", "action"),
    [
        ("all-to-all", {1: [3]}, ["h0", "h1"], "review"),
        ("all-to-all", {1: [3], 3: [1]}, ["h0", "h1"], "review"),
        ("all-to-all", {2: [3]}, ["h1"], "drain"),
        ("all-to-all", {0: [3], 1: [3]}, ["h1"], "drain"),
        ("all-to-all", {0: [2, 3]}, ["h0"], "drain"),
        ("all-reduce", {0: [0, 1, 2, 3]}, ["h0", "h1"], "review"),
        ("square", {2: None}, ["h1"], "drain"),
    ],
)
def test_whom_the_ranks_errors_point_to(store, tmp_path, case, wrong, suspects, action):
    for rank in range(4):
        errors = [ProbeError(case, "steady", "", 1, rank, [0], 0, senders=wrong[rank])] if rank in wrong else []
        (spool := Spool(tmp_path)).save(
            Summary(rank, 4, None, f"h{rank // 2}", probe=ProbeResult(0, [], {}, errors).to_json())
        )
        spool.close()
    draft = Run(
        new_id(), "probe", "h0", datetime.now(UTC), "crashed", configure(["workload=probe"]).identity(), Platform()
    )
    verdict = making.verdict_on(store, ingest_run(store, tmp_path, draft, warmup=0))
    assert (verdict.verdict, verdict.suspects, verdict.next) == ("corrupt", suspects, action)
