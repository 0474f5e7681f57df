"""Which nodes a fleet drains, and which it must not."""

from dataclasses import replace

import pytest

from tests.fleet.test_check import add_fleet, check, verdicts, with_baseline
from tests.store.making import add_changed, add_check, add_run, cli, verdict_on
from trainprint.core.context import Context
from trainprint.core.verdict import Next, Verdict
from trainprint.store.baselines import promote
from trainprint.store.store import Store
from trainprint.verdicts.state import node_states


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def checked(store, run):
    store.add_check(verdict := verdict_on(store, run))
    return verdict


def open_faults(store):
    return sorted(node for node, state in node_states(store, []).items() if state.open_faults)


@pytest.mark.parametrize("then", ["nothing", "promoted", "undone"])
def test_a_majority_against_the_baseline_outweighs_the_nodes_own_verdicts(store, then):
    with_baseline(store)
    runs = add_fleet(store, "yyyyyz")
    assert {checked(store, run).verdict for run in runs} == {"corrupt"}
    if then == "promoted":
        promote(store, runs[0], "The baseline was wrong.")
    elif then == "undone":
        add_fleet(store, "xxxxx")
    assert check(store)["drain"] == ["n6"]
    assert open_faults(store) == ["n6"]
    assert check(store, "fleet.max_age=0.001s")["drain"] == ["n6"]


def test_a_script_is_drained_by_a_majority_or_a_failed_built_in_but_not_on_its_own(store):
    promote(store, add_run(store, name="script", node="n1", bits="x", days_old=9, is_script=True), "")
    odd = add_fleet(store, "xy", name="script", is_script=True)[1]
    (row, _) = check(store)["nodes"]
    assert (row["verdict"], row["next"], row["suspects"]) == ("drift", "review", [])
    assert "hardware is not ruled out" in row["reason"] and "trainprint fleet check" in row["reason"]

    with_baseline(store)
    checked(store, add_run(store, node="n2", bits="y"))
    assert verdict_on(store, odd).verdict == "corrupt"
    cli(store, "fleet", "clear", "n2", "--reason", "A new card.")
    add_fleet(store, "xxy", name="script", is_script=True)
    assert check(store)["drain"] == ["n3"]


def test_a_variable_that_only_the_odd_node_has_is_named_and_drains_nobody(store):
    for node, bits in zip("abc", "xxy", strict=True):
        context = Context(variables={"SMOOTHING": bits == "y"})
        add_changed(store, {"context": context}, node=node, bits=bits, is_script=True)
    document = check(store)
    assert (verdicts(document), "SMOOTHING" in document["reason"]) == ("baselined baselined drift", True)


def test_a_drill_is_on_the_drain_list_while_it_is_the_latest_and_never_stands(store):
    with_baseline(store)
    add_fleet(store, "xxx")
    drill = checked(store, add_run(store, node="n2", bits="y", faulted=True))
    assert (drill.verdict, drill.next, drill.drill) == ("corrupt", "drain", True)
    document = check(store)
    assert (document["drain"], document["drill"], "a drill" in document["reason"]) == (["n2"], True, True)
    assert open_faults(store) == []
    add_run(store, node="n3", bits="z")
    assert [check(store)[name] for name in ("drain", "drill")] == [["n2", "n3"], False]
    add_run(store, node="n2", bits="x")
    add_run(store, node="n3", bits="y", faulted=True)
    assert [check(store)[name] for name in ("drain", "drill")] == [["n3"], False]


def test_the_first_releases_drills_and_lists_of_nodes_drain_nobody(store):
    def old_check(**options):
        run = add_run(store, bits="y", days_old=5, **options)
        store.add_check(replace(add_check(Store(f"{store.location}-2"), run), verdict=Verdict.CORRUPT, next=Next.DRAIN))

    old_check(node="planted", faulted=True)
    old_check(node="good,bad")
    old_check(node="gpu[01-64]")
    assert (check(store)["drain"], open_faults(store)) == ([], ["bad", "good", "gpu[01-64]"])
    for node in ("good", "gpu[01-64]"):
        assert cli(store, "fleet", "clear", node, "--reason", "It was tested.").code == 0
    assert open_faults(store) == ["bad"]


def test_a_good_run_mentions_the_fault_that_stands_against_its_node(store):
    with_baseline(store)
    bad = checked(store, add_run(store, node="n2", bits="y"))
    good = checked(store, add_run(store, node="n2", bits="x"))
    assert (good.verdict, bad.run in good.notes[0], "fleet clear n2" in good.notes[0]) == ("match", True, True)


def test_speed_is_compared_with_a_baseline_only_on_like_hardware(store):
    with_baseline(store)
    slow = {"step_times_ms": [20.0] * 3}
    add_run(store, node="n1", bits="x")
    add_changed(store, slow, node="n2", bits="x")
    for _ in range(2):
        run = add_changed(store, slow, node="n3", bits="x", device_model="B")
        assert verdicts(document := check(store)) == "match slow match"
        assert "Speed was not compared" in document["nodes"][-1]["notes"][-1]
        assert cli(store, "check", run.run, "check.max_slowdown=0.1").code == 0
    add_changed(store, {"step_times_ms": [3.0] * 3}, node="n2", bits="x")
    assert "3.0 ms here and 2.0 ms on n1" in check(store)["nodes"][1]["notes"][0]
    assert check(store, "check.max_slowdown=0.1")["drain"] == ["n2"]


def test_an_expectation_on_the_baselines_loss_can_hold_in_a_fleet(store, tmp_path):
    (tmp_path / "expectations").mkdir()
    (tmp_path / "expectations" / "same.yaml").write_text(
        "steps: [{type: expect_column_pair_values_to_be_equal, column_A: loss, column_B: baseline_loss}]"
    )
    with_baseline(store)
    add_fleet(store, "xx")
    assert check(store, "--config-dir", tmp_path, "expectations=same")["verdict"] == "match"


def test_a_new_script_is_not_told_of_an_unrelated_workload(store):
    with_baseline(store)
    promote(store, add_run(store, name="one", is_script=True), "")
    first = verdict_on(store, add_run(store, name="another", is_script=True))
    assert (first.verdict, "nearest known workload" in first.reason) == ("baselined", False)
