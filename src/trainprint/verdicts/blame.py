"""Finds the nodes and ranks that a difference points to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainprint.comparison.runs import Comparison
from trainprint.core.places import ReplicaSplit
from trainprint.store.records import Run
from trainprint.verdicts.rules import Blame


@dataclass(frozen=True)
class BlamedSplit:
    split: ReplicaSplit
    blame: Blame


def nodes_of_ranks(run: Run, ranks: Iterable[int]) -> list[str]:
    """Only the hosts on which a difference began are suspects, not all that took part."""
    return run.nodes if len(run.nodes) == 1 else list(dict.fromkeys(run.rank(number).host for number in ranks))


def blame_split(run: Run, against_healthy: Comparison | None) -> BlamedSplit | None:
    """A comparison with a rerun whose replicas agree tells which of two ranks went wrong."""
    if (split := run.replica_split) is None:
        return None
    seen = against_healthy.divergence if against_healthy and against_healthy.origin == "computation" else None
    if seen and len(split.suspects) > 1 and (seen.step, seen.kind) == (split.divergence.step, split.divergence.kind):
        split = replace(split, divergence=replace(seen, host=run.rank(seen.rank).host), suspects=[seen.rank])
    if split.unlike:
        return BlamedSplit(split, Blame.PLATFORM)
    return BlamedSplit(split, Blame.ONE_NODE if len(nodes_of_ranks(run, split.suspects)) == 1 else Blame.SEVERAL_NODES)
