"""Chooses the reference that each run is compared with, and says how far it is trusted. It gives no verdict.

The runs are those of one workload on one platform. A run on its own is a vote with one voter.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

QUORUM = 3
"""The number of nodes from which a majority counts. Among one node's own runs, it is the number of runs."""


class Relation(Enum):
    """What the reference is to the run."""

    SAME_PLATFORM = auto()
    """Its bits are known to be those of the run's platform."""
    OTHER_PLATFORM = auto()
    ITSELF = auto()
    MISSING = auto()
    DAMAGED = auto()


class Trust(Enum):
    """How far the reference is trusted. Where there is none, it says how far the run's own bits are."""

    CONFIRMED = auto()
    """It was promoted, or several nodes gave its bits."""
    OWN = auto()
    """Only the node under test has given its bits."""
    UNCONFIRMED = auto()
    """Only one other node has given its bits."""
    CONTESTED = auto()
    """Most nodes agree with the run, and not with the reference."""
    SUPERSEDED = auto()
    """The run is from before a change that reached the whole fleet, or that was promoted."""
    TIED = auto()
    """The nodes disagree, and no side has a majority."""
    UNREPEATABLE = auto()
    """No two nodes agree, or the only node disagrees with itself."""


@dataclass(frozen=True)
class Reference:
    relation: Relation
    trust: Trust
    run: str | None = None


@dataclass(frozen=True)
class Ballot:
    """What the vote knows of one run."""

    run: str
    node: str
    bits: str
    is_latest: bool = True
    """Only the latest run on a device votes. The others get a reference all the same."""
    is_complete: bool = True
    is_fit_as_baseline: bool = True
    is_rerun: bool = False


@dataclass(frozen=True)
class Incumbent:
    """The baseline of the platform, or else the nearest one."""

    run: str
    node: str
    bits: str
    is_provisional: bool = False
    is_same_platform: bool = True


@dataclass(frozen=True)
class Vote:
    """Nodes vote, not devices or runs, so that one node never outweighs another."""

    finished: Sequence[Ballot]
    baseline: Incumbent | None
    support: dict[str, set[str]]
    """For each set of bits, the nodes that gave it in any run."""
    votes: dict[str, set[str]]
    """For each set of bits, the nodes that gave it in a latest run."""
    node_count: int
    voter_count: int
    majority: Ballot | None
    """One run with the bits that two or more nodes, and over half of all, vote for."""
    baseline_repeats: Sequence[Ballot]
    """The other runs that have the baseline's bits. Reruns are left out."""
    has_only_dissenters: bool
    """Every node has had a run that differs from the majority."""

    @property
    def has_quorum(self) -> bool:
        return self.voter_count >= QUORUM

    def is_in_majority(self, ballot: Ballot) -> bool:
        return self.majority is not None and ballot.is_complete and ballot.bits == self.majority.bits

    def reference_for(self, ballots: Sequence[Ballot]) -> Reference:
        """Choose for a run and its reruns. If one of them is the odd one out, all are compared as it is."""
        for ballot in ballots:
            if reference := self._reference_for_dissenter(ballot):
                return reference
        ballot, baseline = ballots[0], self.baseline
        if baseline is None:
            return Reference(Relation.MISSING, self._trust_in_own_bits(ballot))
        if ballot.run == baseline.run and not (self._is_baseline_confirmed and self.baseline_repeats):
            return Reference(Relation.ITSELF, Trust.UNREPEATABLE if self._all_disagree else Trust.OWN, baseline.run)
        relation = Relation.SAME_PLATFORM if baseline.is_same_platform else Relation.OTHER_PLATFORM
        return Reference(relation, self._trust_in(baseline, ballot), baseline.run)

    def _reference_for_dissenter(self, ballot: Ballot) -> Reference | None:
        """Return the run that shows `ballot` to be wrong, if there is one."""
        baseline = self.baseline
        if self._all_disagree or self.is_in_majority(ballot) or (baseline and ballot.bits == baseline.bits):
            return None
        is_widespread = self._is_widespread(ballot)
        if is_widespread and baseline and baseline.is_same_platform:
            return None
        if (witness := self._witness(ballot)) is None:
            return None
        run, trust = witness
        # An old difference that most nodes shared, and that has passed, was not the fault of any one of them.
        if ballot.is_complete and not ballot.is_latest and (is_widespread or self.has_only_dissenters):
            trust = Trust.SUPERSEDED
        return Reference(Relation.SAME_PLATFORM, trust, run)

    def _witness(self, ballot: Ballot) -> tuple[str, Trust] | None:
        baseline, majority = self.baseline, self.majority
        if majority and not (baseline and majority.bits == baseline.bits):
            return (majority.run, Trust.CONFIRMED) if self.has_quorum else None
        if baseline:
            trust = Trust.CONFIRMED if self._is_baseline_confirmed else Trust.OWN
            if (majority and self.has_quorum) or ballot.node in self.support.get(baseline.bits, ()):
                return baseline.run, trust
            if baseline.is_same_platform:
                return (baseline.run, trust) if trust is Trust.CONFIRMED or ballot.node == baseline.node else None
        usual = self._usual_run_of_lone_node()
        return (usual.run, Trust.OWN) if usual and usual.bits != ballot.bits else None

    def _trust_in(self, baseline: Incumbent, ballot: Ballot) -> Trust:
        if self._all_disagree:
            return Trust.UNREPEATABLE
        if ballot.bits == baseline.bits:
            return Trust.CONFIRMED if self._is_baseline_confirmed else Trust.OWN
        if not baseline.is_same_platform:
            return self._trust_in_own_bits(ballot)
        return Trust.CONTESTED if self.is_in_majority(ballot) or self._is_widespread(ballot) else Trust.UNCONFIRMED

    def _trust_in_own_bits(self, ballot: Ballot) -> Trust:
        if self._all_disagree:
            return Trust.UNREPEATABLE
        if self.node_count > 1 and not self.is_in_majority(ballot):
            return Trust.TIED
        if self.node_count == 1 and len(self.support) > 1 and self._usual_run_of_lone_node() is None:
            return Trust.UNREPEATABLE
        return Trust.CONFIRMED if self.has_quorum else Trust.OWN

    def _usual_run_of_lone_node(self) -> Ballot | None:
        if self.node_count != 1 or len(self.finished) < QUORUM:
            return None
        bits, count = Counter(ballot.bits for ballot in self.finished).most_common(1)[0]
        return _representative(self.finished, bits) if count > len(self.finished) / 2 else None

    def _is_widespread(self, ballot: Ballot) -> bool:
        return len(self.support.get(ballot.bits, ())) > max(1, self.node_count / 2)

    @cached_property
    def _is_baseline_confirmed(self) -> bool:
        baseline = self.baseline
        if baseline is None:
            return False
        return not baseline.is_provisional or any(node != baseline.node for node in self.support.get(baseline.bits, ()))

    @cached_property
    def _all_disagree(self) -> bool:
        if not self.has_quorum or self.majority or any(len(nodes) > 1 for nodes in self.votes.values()):
            return False
        return not (self._is_baseline_confirmed and any(ballot.is_latest for ballot in self.baseline_repeats))


def count_votes(ballots: Sequence[Ballot], baseline: Incumbent | None) -> Vote:
    finished = [ballot for ballot in ballots if ballot.is_complete]
    latest = [ballot for ballot in finished if ballot.is_latest]
    votes, nodes, voters = _nodes_by_bits(latest), {each.node for each in finished}, {each.node for each in latest}
    majority = _majority(latest, votes, len(voters))
    dissenters = {each.node for each in finished if majority and each.bits != majority.bits}
    repeats = [
        each
        for each in finished
        if baseline and each.bits == baseline.bits and each.run != baseline.run and not each.is_rerun
    ]
    only_dissenters = len(voters) >= QUORUM and dissenters == nodes
    return Vote(
        finished, baseline, _nodes_by_bits(finished), votes, len(nodes), len(voters), majority, repeats, only_dissenters
    )


def _nodes_by_bits(ballots: Iterable[Ballot]) -> dict[str, set[str]]:
    nodes = defaultdict(set)
    for ballot in ballots:
        nodes[ballot.bits].add(ballot.node)
    return dict(nodes)


def _majority(latest: Sequence[Ballot], votes: dict[str, set[str]], voter_count: int) -> Ballot | None:
    # A node whose devices disagree votes twice, so two sets of bits can each have over half.
    ranked = sorted(votes, key=lambda bits: -len(votes[bits]))
    runner_up = len(votes[ranked[1]]) if len(ranked) > 1 else 0
    if not ranked or len(votes[ranked[0]]) <= max(1, voter_count / 2, runner_up):
        return None
    return _representative(latest, ranked[0])


def _representative(ballots: Sequence[Ballot], bits: str) -> Ballot:
    """Return the oldest run with these bits, preferring one that can be a baseline."""
    return min(
        (each for each in ballots if each.bits == bits), key=lambda each: (not each.is_fit_as_baseline, each.run)
    )
