"""What must hold of the vote and the rules together, whatever the fleet."""

from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.verdicts.rules import Evidence, Observed, decide
from trainprint.verdicts.vote import Ballot, Incumbent, count_votes

NODES, BITS = st.sampled_from("abcdefg"), st.sampled_from("xxxyz")
FLEETS = st.lists(
    st.tuples(NODES, BITS, st.booleans(), st.sampled_from([True, True, False])), min_size=1, max_size=12
).map(lambda rows: [Ballot(f"run{number:02}", *row) for number, row in enumerate(rows)])
BASELINES = st.none() | st.builds(Incumbent, st.just("base"), NODES, BITS, st.booleans(), st.booleans())
many = settings(max_examples=250)


def verdicts(ballots, baseline=None, *, in_computation=True, **options):
    bits = {ballot.run: ballot.bits for ballot in ballots} | {"base": baseline and baseline.bits}
    vote, found = count_votes(ballots, baseline), {}
    for ballot in ballots:
        reference = vote.reference_for([ballot])
        is_same = bits.get(reference.run) == ballot.bits
        differs = reference.run is not None and not is_same
        run = Observed(ballot.is_complete, equal=is_same and ballot.is_complete, miscomputed=differs and in_computation)
        found[ballot.run] = decide(Evidence(reference, [run], needs_second_node=True, **options)).verdict
    return found


@many
@given(FLEETS, BASELINES)
def test_a_pass_needs_a_finished_run_and_a_witness(ballots, baseline):
    found = verdicts(ballots, baseline)
    voters = {ballot.node for ballot in ballots if ballot.is_latest and ballot.is_complete}
    for ballot in ballots:
        agreeing = {each.node for each in ballots if each.bits == ballot.bits and each.is_complete}
        if found[ballot.run] == "match":
            assert ballot.is_complete and ballot.bits == baseline.bits
            assert not baseline.is_provisional or agreeing - {baseline.node}
        if found[ballot.run] == "baselined":
            assert ballot.is_complete and baseline is None and len(voters) >= 3 and len(agreeing) > len(voters) / 2


@many
@given(FLEETS, BASELINES, st.randoms(use_true_random=False))
def test_the_order_of_the_runs_decides_nothing(ballots, baseline, random):
    assert verdicts(ballots, baseline) == verdicts(random.sample(ballots, len(ballots)), baseline)


@many
@given(FLEETS, BASELINES)
def test_only_a_strict_miscomputation_is_corrupt(ballots, baseline):
    assert "corrupt" not in verdicts(ballots, baseline, in_computation=False).values()
    assert "corrupt" not in verdicts(ballots, baseline, strict=False).values()


@many
@given(st.integers(2, 6), st.lists(st.sampled_from("yz"), min_size=1, max_size=16), st.booleans())
def test_one_bad_node_never_condemns_the_others_however_many_devices_it_has(good, wrong, has_baseline):
    healthy = [Ballot(f"good{number}", f"node{number}", "x") for number in range(good)]
    bad = [Ballot(f"bad{number}", "bad", bits) for number, bits in enumerate(wrong)]
    found = verdicts(healthy + bad, Incumbent("base", "old", "x") if has_baseline else None)
    assert {found[ballot.run] for ballot in healthy} == {"match" if has_baseline else "baselined"}
    assert {found[ballot.run] for ballot in bad} == {"corrupt"}
