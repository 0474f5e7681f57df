from trainprint.core.guard_result import Coverage, GuardResult


def test_a_rank_that_trained_unchecked_is_not_hidden_by_the_others():
    checked = GuardResult(Coverage(steps=5, replayed_steps=1, operators=9, replayed_operators=9))
    unchecked, idle = GuardResult(Coverage(steps=5)), GuardResult()
    assert GuardResult.merged([checked, checked, idle]).has_checked
    assert not GuardResult.merged([checked, unchecked]).has_checked
    assert GuardResult.merged([unchecked, unchecked]).turned_off is None
