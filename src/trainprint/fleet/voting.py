"""The rules by which the runs of one workload on one platform judge each other. Nothing here reads or writes."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

QUORUM = 3
_DEVIATIONS_PER_MAD = 1.4826

Difference = Literal["computation", "other", "none", "unreadable"]
"""Where a run first differs from another: in what it computed from equal inputs, elsewhere, or not as far as it got."""


@dataclass(frozen=True)
class Ballot:
    run: str
    node: str
    fingerprint: str
    latest: bool = True
    """Only a device's latest run votes. The others are judged all the same."""
    complete: bool = True
    finite: bool = True
    fit_as_baseline: bool = True


@dataclass(frozen=True)
class Standard:
    """The platform's baseline, else the nearest."""

    run: str
    node: str
    fingerprint: str
    provisional: bool = False
    same_platform: bool = True


@dataclass(frozen=True)
class Ruling:
    verdict: str
    rule: str
    """Which rule gave it, for choosing the words."""
    against: str | None = None
    """The run that it was held to."""


@dataclass(frozen=True)
class Tally:
    rulings: dict[str, Ruling]
    """By run."""
    voters: int
    votes: dict[str, set[str]]
    """The nodes whose latest runs have each fingerprint."""
    majority: Ballot | None
    move: Literal["create", "inherit", "confirm"] | None


def vote(
    ballots: Sequence[Ballot],
    baseline: Standard | None,
    differs: Callable[[str, str], Difference],
    *,
    strict: bool = True,
    may_create_baseline: bool = True,
) -> Tally:
    """Nodes vote, not devices or runs, so that one node never outweighs another. `differs` takes two runs' ids."""
    finished = [ballot for ballot in ballots if ballot.complete]
    support, votes = _nodes_by_fingerprint(finished), _nodes_by_fingerprint(each for each in finished if each.latest)
    nodes, voters = {each.node for each in finished}, {each.node for each in finished if each.latest}
    majority = _majority(finished, votes, len(voters))
    has_quorum = len(voters) >= QUORUM
    held = baseline is not None and baseline.same_platform
    expected = baseline.fingerprint if baseline else None
    agreeing = support.get(expected or "", set())
    trusted = baseline is not None and (not baseline.provisional or bool(agreeing - {baseline.node}))
    repeats = [each for each in finished if baseline and each.fingerprint == expected and each.run != baseline.run]
    all_disagree = (
        has_quorum
        and all(len(camp) == 1 for camp in votes.values())
        and not (trusted and any(each.latest for each in repeats))
    )
    dissenters = {each.node for each in finished if each.fingerprint != (majority or each).fingerprint}

    def standard_for(ballot: Ballot) -> str | None:
        """The run that is beyond doubt, so that a run unlike it is wrong."""
        if all_disagree:
            return None
        if majority and majority.fingerprint != expected:
            return majority.run if has_quorum else None
        if baseline and held and (trusted or ballot.node == baseline.node):
            return baseline.run
        if baseline and ((majority and has_quorum) or ballot.node in agreeing):
            return baseline.run
        return None

    def rule(ballot: Ballot) -> Ruling:
        standard, against = standard_for(ballot), baseline.run if baseline else None
        camp = support.get(ballot.fingerprint, set())
        is_widespread = len(camp) > max(1, len(nodes) / 2)
        if not ballot.complete:
            went_wrong = strict and standard and differs(standard, ballot.run) == "computation"
            return Ruling("corrupt", "corrupt", standard) if went_wrong else Ruling("inconclusive", "unfinished")
        if all_disagree and ballot.latest:
            return Ruling("nondeterministic", "all_disagree")
        if ballot.fingerprint == expected:
            if trusted and repeats:
                return Ruling("match", "match", against)
            return Ruling("inconclusive", "own_baseline", against)
        is_majority = majority is not None and ballot.fingerprint == majority.fingerprint
        if not ballot.finite and (is_majority or not standard):
            return Ruling("nonfinite", "nonfinite")
        if held and (is_majority or is_widespread):
            return Ruling("inconclusive", "baseline_suspect", against)
        if standard and not is_majority:
            # What struck most nodes alike, or every node, and has passed, was no fault of one of them.
            if not ballot.latest and (is_widespread or (has_quorum and dissenters == nodes)):
                return Ruling("inconclusive", "bygone", standard)
            return _dissent(differs(standard, ballot.run), standard, strict)
        if held:
            return Ruling("inconclusive", "either_node", against) if strict else _dissent("other", against, strict)
        if len(nodes) == 1 and len(support) > 1:
            return Ruling("nondeterministic", "own_runs_disagree")
        if not is_majority and len(nodes) > 1:
            return Ruling("inconclusive", "tie")
        if baseline:
            return Ruling("drift", "drift", against)
        if not (majority and has_quorum):
            return Ruling("inconclusive", "too_few")
        if not majority.fit_as_baseline:
            return Ruling("inconclusive", "unfit", majority.run)
        verdict = "baselined" if may_create_baseline else "inconclusive"
        return Ruling(verdict, "baselined" if may_create_baseline else "no_baseline", majority.run)

    rulings = {ballot.run: rule(ballot) for ballot in ballots}
    move: Literal["create", "inherit", "confirm"] | None = None
    if majority and rulings[majority.run].verdict == "baselined":
        move = "create"
    elif baseline and majority and majority.fingerprint == expected:
        move = "inherit" if not held else "confirm" if baseline.provisional else None
    return Tally(rulings, len(voters), votes, majority, move)


def slowest_among(medians: Sequence[float], jitters: Sequence[float], max_slowdown: float) -> float:
    """The step time above which a device is slow, given its peers' median steps and the MADs within their runs."""
    typical = statistics.median(medians)
    between = statistics.median(abs(median - typical) for median in medians)
    return typical * (1 + max_slowdown) + _DEVIATIONS_PER_MAD * (3 * between + 2 * statistics.median(jitters))


def _dissent(difference: Difference, standard: str | None, strict: bool) -> Ruling:
    if difference in ("none", "unreadable"):
        return Ruling("inconclusive", "unfinished" if difference == "none" else "damaged", standard)
    if difference == "computation" and strict:
        return Ruling("corrupt", "corrupt", standard)
    return Ruling("nondeterministic", "differs", standard)


def _nodes_by_fingerprint(ballots: Iterable[Ballot]) -> dict[str, set[str]]:
    nodes = defaultdict(set)
    for ballot in ballots:
        nodes[ballot.fingerprint].add(ballot.node)
    return dict(nodes)


def _majority(finished: Sequence[Ballot], votes: dict[str, set[str]], voters: int) -> Ballot | None:
    """One run of the fingerprint that two or more nodes, and over half of all, vote for."""
    # A node whose devices disagree votes twice, so two fingerprints can each have over half.
    ranked = sorted(votes, key=lambda fingerprint: -len(votes[fingerprint]))
    counts = [*(len(votes[fingerprint]) for fingerprint in ranked[:2]), 0, 0]
    if counts[0] <= max(1, voters / 2, counts[1]):
        return None
    members = (each for each in finished if each.latest and each.fingerprint == ranked[0])
    return min(members, key=lambda each: (not each.fit_as_baseline, each.run))
