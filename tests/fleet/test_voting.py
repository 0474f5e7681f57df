"""What must hold of the voting rules, whatever the fleet."""

from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.fleet.voting import Ballot, Standard, slowest_among, vote

NODES, BITS = st.sampled_from("abcdefg"), st.sampled_from("xxxyz")
FLEETS = st.lists(
    st.tuples(NODES, BITS, st.booleans(), st.sampled_from([True, True, False])), min_size=1, max_size=12
).map(lambda rows: [Ballot(f"run{number:02}", *row) for number, row in enumerate(rows)])
BASELINES = st.none() | st.builds(Standard, st.just("base"), NODES, BITS, st.booleans(), st.booleans())
many = settings(max_examples=250)


def tally(ballots, baseline=None, difference="computation", **options):
    bits = {ballot.run: ballot.fingerprint for ballot in ballots} | {"base": baseline and baseline.fingerprint}
    return vote(ballots, baseline, lambda one, other: "none" if bits[one] == bits[other] else difference, **options)


def verdicts(*arguments, **options):
    return {run: ruling.verdict for run, ruling in tally(*arguments, **options).rulings.items()}


@many
@given(FLEETS, BASELINES)
def test_a_pass_needs_a_finished_run_and_a_witness(ballots, baseline):
    found = verdicts(ballots, baseline)
    voters = {ballot.node for ballot in ballots if ballot.latest and ballot.complete}
    for ballot in ballots:
        agreeing = {each.node for each in ballots if each.fingerprint == ballot.fingerprint and each.complete}
        if found[ballot.run] == "match":
            assert ballot.complete and ballot.fingerprint == baseline.fingerprint
            assert not baseline.provisional or agreeing - {baseline.node}
        if found[ballot.run] == "baselined":
            assert ballot.complete and baseline is None and len(voters) >= 3 and len(agreeing) > len(voters) / 2


@many
@given(FLEETS, BASELINES, st.randoms(use_true_random=False))
def test_the_order_of_the_runs_decides_nothing(ballots, baseline, random):
    assert tally(ballots, baseline) == tally(random.sample(ballots, len(ballots)), baseline)


@many
@given(FLEETS, BASELINES, st.sampled_from(["other", "unreadable", "none"]))
def test_only_a_strict_miscomputation_is_corrupt(ballots, baseline, difference):
    assert "corrupt" not in verdicts(ballots, baseline, difference).values()
    assert "corrupt" not in verdicts(ballots, baseline, strict=False).values()


@many
@given(st.integers(2, 6), st.lists(st.sampled_from("yz"), min_size=1, max_size=16), st.booleans())
def test_one_bad_node_never_condemns_the_others_however_many_devices_it_has(good, wrong, has_baseline):
    healthy = [Ballot(f"good{number}", f"node{number}", "x") for number in range(good)]
    bad = [Ballot(f"bad{number}", "bad", bits) for number, bits in enumerate(wrong)]
    found = verdicts(healthy + bad, Standard("base", "old", "x") if has_baseline else None)
    assert {found[ballot.run] for ballot in healthy} == {"match" if has_baseline else "baselined"}
    assert {found[ballot.run] for ballot in bad} == {"corrupt"}


@many
@given(FLEETS, BASELINES.filter(bool))
def test_no_vote_replaces_a_baseline(ballots, baseline):
    found = tally(ballots, baseline)
    assert found.move != "create"
    assert found.move is None or found.majority.fingerprint == baseline.fingerprint


@given(st.lists(st.floats(95, 105), min_size=5, max_size=50), st.floats(200, 1e6))
def test_one_slow_node_does_not_raise_the_bar_past_itself(medians, slow):
    assert max(medians) <= slowest_among([*medians, slow], [0.1] * len(medians), 0.11) < slow
