"""The budget, on a clock that the test moves."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.guarding.peers import Peers
from trainprint.guarding.schedule import Kind, Schedule


def simulate(budget, costs, steps, pause_seconds=0):
    """Each step takes a second. Return the true overhead after each check, the kinds, and the schedule."""
    now, spent, overheads, kinds = [0.0], 0.0, [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainprint.guarding.schedule.perf_counter", lambda: now[0])
        schedule = Schedule(budget, None, Peers())
        schedule.training_begins()
        for step in range(1, steps + 1):
            now[0] += 1
            if step != schedule.next_step:
                schedule.plain_step_ends()
                continue
            kinds.append(schedule.next_kind)
            cost = costs[schedule.next_kind]
            now[0], spent = now[0] + cost + pause_seconds, spent + cost
            # A part of the cost is torch's, and shows only in the step's length.
            schedule.checked_step_ends(step, 0.7 * cost, job_recomputes=Kind.RECOMPUTATION in costs)
            overheads.append(spent / (now[0] - spent))
    return overheads, kinds, schedule


@settings(max_examples=20)
@given(budget=st.floats(0.005, 0.2), cost=st.floats(0.5, 8))
def test_from_the_second_check_on_the_cost_is_just_within_the_budget(budget, cost):
    overheads, _, schedule = simulate(budget, {Kind.REPLAY: cost}, round(8 * cost / budget))
    assert len(overheads) >= 6 and all(0.7 * budget < each <= budget for each in overheads[1:])
    assert schedule.overhead == pytest.approx(len(overheads) * cost / round(8 * cost / budget))


def test_a_job_that_recomputes_gets_many_cheap_checks_between_the_replays():
    overheads, kinds, _ = simulate(0.01, {Kind.REPLAY: 2, Kind.RECOMPUTATION: 0.2}, 4000)
    assert max(overheads[2:]) <= 0.011 and kinds.count(Kind.RECOMPUTATION) > 8 * kinds.count(Kind.REPLAY) > 50


def test_a_checkpoint_inside_a_checked_step_does_not_end_the_checks():
    assert len(simulate(0.01, {Kind.REPLAY: 2}, 1000, pause_seconds=100)[0]) > 1
