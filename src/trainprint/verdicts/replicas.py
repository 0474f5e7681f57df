"""Who is to blame where the replicas of a run disagree."""

from dataclasses import dataclass, replace

from trainprint.comparison.first_difference import Divergence, format_divergence
from trainprint.comparison.runs import Comparison
from trainprint.store.records import Run
from trainprint.verdicts.rules import Blame


@dataclass(frozen=True)
class Split:
    divergence: Divergence
    blame: Blame
    words: str


def examine_split(run: Run, witness: Comparison | None) -> Split:
    """`witness` compares the run with a repeat whose replicas agree. It tells which of two ranks went wrong."""
    assert run.replica_split is not None
    fields = dict(run.replica_split)
    suspects, unlike = fields.pop("suspects"), fields.pop("unlike")
    divergence = Divergence(**fields)
    hosts = {entry["rank"]: entry["host"] for entry in run.ranks}
    if witness and witness.divergence and witness.origin == "computation" and len(suspects) > 1:
        seen = witness.divergence
        if seen.step == divergence.step and seen.kind == divergence.kind:
            divergence, suspects = replace(seen, host=hosts[seen.rank]), [seen.rank]
    named = ", ".join(f"rank {rank} on {hosts[rank]}" for rank in suspects[:8])
    if len(suspects) > 1:
        who = f"These differ from each other, and nothing tells which is wrong: {named}."
    else:
        who = f"The one that differs is {named}."
    words = f"The replicas, which must hold the same bits, part at {format_divergence(divergence)}. {who}"
    if unlike:
        return Split(divergence, "platform", f"{words} They run on different platforms ({unlike}): make them alike.")
    if len({hosts[rank] for rank in suspects}) > 1:
        return Split(divergence, "several_hosts", f"{words} Check each host on its own, or add a third.")
    return Split(divergence, "one_host", words)
