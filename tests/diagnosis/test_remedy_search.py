"""The search, against every way in which remedies may combine. Real runs of it are in test_audit.py."""

import itertools

import pytest

from trainprint.diagnosis.audit import REMEDIES, smallest_cure

NAMES = list(REMEDIES)
SETS = [set(each) for size in range(1, 5) for each in itertools.combinations(NAMES, size)]


@pytest.mark.parametrize("one", SETS)
def test_it_finds_the_smallest_then_cheapest_cure(one):
    for other in SETS:
        found = smallest_cure(lambda tried, other=other: one <= set(tried) or other <= set(tried))
        best = min(one, other, key=lambda cure: (len(cure), sorted(map(NAMES.index, cure), reverse=True)))
        assert set(found) == best


def test_it_gives_up_after_five_trials_when_nothing_helps():
    trials = []
    assert smallest_cure(lambda tried: trials.append(tried) or False) == ()
    assert len(trials) == 5


def test_a_remedy_under_which_the_training_fails_is_left_out():
    def cures(tried):
        return None if "deterministic_algorithms" in tried else {"seed", "single_thread"} <= set(tried)

    assert smallest_cure(cures) == ("seed", "single_thread")
