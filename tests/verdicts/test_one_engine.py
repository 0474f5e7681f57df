"""`check` and `fleet check` give the same answer on the same evidence."""

import shutil
import tempfile
from dataclasses import replace
from datetime import timedelta

from hypothesis import event, given, settings
from hypothesis import strategies as st

from tests.store.making import add_run, sealed_run, verdict_on
from trainprint.core.settings import BaselineSettings, CheckSettings
from trainprint.fleet.judgement import judge_fleet
from trainprint.store.baselines import all_baselines, promote
from trainprint.store.store import Store
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import judge
from trainprint.verdicts.policy import Policy

RUNS = st.tuples(
    st.sampled_from("xxyyz"),
    st.sampled_from(
        [{}, {}, {}, {"status": "crashed"}, {"nonfinite": True}, {"step_times_ms": [50.0] * 3}, {"faulted": True}]
    ),
)
POLICIES = st.builds(
    Policy,
    st.builds(BaselineSettings, missing=st.sampled_from(["create", "fail"])),
    st.builds(CheckSettings, allow_drift=st.booleans(), max_slowdown=st.sampled_from([None, 0.1])),
)


def fleet_row(store, policy):
    (row,) = judge_fleet(store, policy, timedelta(days=1), nodes=["n1"]).checks
    return row


def answer(check):
    fields = check.to_json()
    for name in ("check", "checked", "expectations", "notes"):
        del fields[name]
    return fields


@settings(max_examples=70)
@given(
    baseline=st.sampled_from(["none", "promoted", "promoted", "this node's", "another node's"]),
    torch=st.sampled_from("112"),
    runs=st.lists(RUNS, min_size=1, max_size=3),
    policy=POLICIES,
    is_script=st.booleans(),
)
def test_a_fleet_of_one_equals_check(baseline, torch, runs, policy, is_script):
    with tempfile.TemporaryDirectory() as folder:
        store = Store(f"{folder}/alone")
        if baseline != "none":
            first = add_run(
                store, bits="x", node="n1" if baseline == "this node's" else "n0", days_old=9, is_script=is_script
            )
            promote(store, first, "") if baseline == "promoted" else store.add_check(verdict_on(store, first))
        made = []
        for bits, changes in runs:
            run = sealed_run(
                store, bits=bits, node="n1", torch=torch, is_script=is_script, rerun_of=made[0].run if made else None
            )
            made.append(replace(run, **changes))
            store.add_run(made[-1])
        fleet, strict_fleet = (Store(shutil.copytree(store.location, f"{folder}/{name}")) for name in "ab")

        alone = judge(store, Attempt(made[0], store.reruns_of(made[0])), policy)
        with_witness = fleet_row(strict_fleet, replace(policy, needs_second_node=True))
        row = fleet_row(fleet, policy)
        event(alone.verdict)
        assert answer(row) == answer(alone)
        moves = [
            [(each.run, each.action, each.provisional) for each in all_baselines(one)[0]] for one in (store, fleet)
        ]
        assert moves[0] == moves[1]
        # The one thing that a fleet asks beyond `check` is a second node's word for a pass.
        if answer(with_witness) != answer(alone):
            assert (alone.exit_code, with_witness.verdict) == (0, "inconclusive")
            assert baseline in ("none", "this node's")
