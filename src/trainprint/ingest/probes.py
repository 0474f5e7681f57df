"""Adds up what each rank's probe found, and finds the ranks that its faults point to."""

from collections.abc import Sequence
from dataclasses import replace

from trainprint.core.places import Device, DeviceFault
from trainprint.core.probe_result import ProbeError, ProbeResult
from trainprint.recorder.sink import Summary
from trainprint.store.records import Run
from trainprint.store.store import Store

_MAX_NAMED = 4


def with_probe_result(store: Store, run: Run, summaries: Sequence[Summary]) -> Run:
    """Store each rank's script too. A fault that the device showed in another way comes before the probe's."""
    results = [ProbeResult.from_json(summary.probe) for summary in summaries if summary.probe]
    if not results:
        return run
    store.add_logs(
        run.run, {f"probe-{each.rank}.py": each.probe_script.encode() for each in summaries if each.probe_script}
    )
    run = replace(run, probe=ProbeResult.merged(results))
    return replace(run, device_fault=run.device_fault or _device_fault(run, {each.rank: each for each in summaries}))


def describe_error(error: ProbeError, *, where: str = "") -> str:
    behaviour = {"steady": "is the same each time", "rounding": "is as small as rounding"}.get(error.kind, error.kind)
    return f"the probe's '{error.case}' came out wrong{where}, and the error {behaviour}. {error.description}"


def _device_fault(run: Run, by_rank: dict[int, Summary]) -> DeviceFault | None:
    assert run.probe is not None
    if not (faults := run.probe.faults):
        return None
    faults = [fault for fault in faults if fault.is_planted == faults[0].is_planted]

    def name(rank: int) -> str:
        return f"rank {rank} on {by_rank[rank].host}" if rank in by_rank else f"rank {rank}"

    # A rank that computes wrongly by itself explains what goes wrong in the collectives.
    own = [fault for fault in faults if fault.senders is None]
    links = [fault for fault in faults if fault.case.endswith("all-to-all")]
    first = (own or links or faults)[0]
    ranks = list(dict.fromkeys(fault.rank for fault in own)) or _ranks_of_links(links) or first.senders or []
    sentences = [describe_error(first, where=f" at {name(first.rank)}" if run.workload.ranks > 1 else "")]
    if not own and links:
        pairs = dict.fromkeys((sender, fault.rank) for fault in links for sender in fault.senders or ())
        named = "; ".join(f"from {name(sender)} to {name(receiver)}" for sender, receiver in list(pairs)[:_MAX_NAMED])
        sentences.append(f"The data came wrong {named}{_more(len(pairs))}.")
        if len(ranks) == 1:
            sentences.append(f"Every such link has {name(ranks[0])} at one end.")
    elif not own:
        sentences.append("Every rank takes part in it, and no single link carried wrong data.")
    if others := list(dict.fromkeys(fault.case for fault in faults if fault.case != first.case)):
        sentences.append(f"Also wrong: {', '.join(others[:_MAX_NAMED])}{_more(len(others))}.")
    hosts = list(dict.fromkeys(by_rank[rank].host for rank in ranks if rank in by_rank))
    is_one_device = bool(own) or len(ranks) == 1
    return DeviceFault(
        " ".join(sentences),
        hosts if len(run.nodes) > 1 else [],
        Device.from_json(by_rank[ranks[0]].device) if is_one_device and ranks[0] in by_rank else Device(),
        is_shared=not is_one_device,
        place=first.divergence(by_rank[first.rank].host),
        is_planted=first.is_planted,
    )


def _ranks_of_links(faults: Sequence[ProbeError]) -> list[int]:
    """Return the one rank that all the bad links share, or else every rank at either end of one."""
    links = [{sender, fault.rank} for fault in faults for sender in fault.senders or ()]
    if not links:
        return []
    return sorted(shared if len(shared := set.intersection(*links)) == 1 else set.union(*links))


def _more(count: int) -> str:
    return f", and {count - _MAX_NAMED:,} more" if count > _MAX_NAMED else ""
