"""Builds a run from what the processes of a job recorded."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from trainprint.comparison.replicas import find_split, find_split_of_weights
from trainprint.core.context import Context
from trainprint.core.engine_settings import EngineSettings
from trainprint.core.places import Device, DeviceFault, Rank, ReplicaSplit, step_of_nonfinite_loss
from trainprint.core.platform import INSTALLED, UNFINISHED, FieldKind, Platform, field_kind
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.findings.evidence import RankEvidence
from trainprint.findings.examine import examine
from trainprint.findings.nonfinite import earliest
from trainprint.ingest.probes import with_probe_result
from trainprint.ingest.traces import RankResult, write_trace
from trainprint.metrics.summary import summarize_times
from trainprint.recorder.shared_paths import LEFT_BY_FIRST_RUN, SharedPaths
from trainprint.recorder.sink import Summary
from trainprint.recorder.spool import read_blocks, read_summaries
from trainprint.store.records import Run, Status
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace, run_fingerprint

_MAX_FAULTS_NAMED = 4
_NO_STEP = (
    "no training step was seen. A script must call backward() and then update its weights, outside compiled code, in a "
    "Python that is not started with -E, -I or -S"
)
_UNSEEN_FORK = (
    "training went on in a forked process, where it is not recorded. Train in one process, or fork before any model is "
    "called"
)


def ingest_run(store: Store, folder: Path, draft: Run, *, warmup: int, engine: EngineSettings | None = None) -> Run:
    """Store the traces of the spools in `folder`, and return their run, which the caller then stores.

    The status of `draft` says how the processes ended, as seen from outside.
    """
    processes = read_summaries(folder)
    if draft.complete and any(summary.is_unseen_fork for summary, _ in processes):
        draft = replace(draft, status="incomplete", error=_UNSEEN_FORK)
    recorded = _trainers([(summary, spool) for summary, spool in processes if not summary.is_unseen_fork])
    results = [write_trace(store, summary, spool, draft.run) for summary, spool in recorded]
    run = complete_run(draft, results, warmup=warmup, engine=engine)
    run = replace(run, device_fault=_device_fault(run, [summary for summary, _ in processes]) or draft.device_fault)
    run = with_probe_result(store, run, [summary for summary, _ in processes])
    if left := SharedPaths(folder, LEFT_BY_FIRST_RUN).read():
        run = replace(run, context=replace(run.context or Context(), left_by_first_run=sorted(left)))
    run = replace(
        run, replica_split=_replica_split(StoredTrace(store, run), [each.summary for each in results], engine)
    )
    evidence = [RankEvidence(each.rank.rank, each.tally, each.summary.facts) for each in results]
    return replace(run, findings=examine(run, evidence))


def _device_fault(run: Run, summaries: list[Summary]) -> DeviceFault | None:
    """Any process can show it, also one that never took a step."""
    faulty = [summary for summary in summaries if summary.device_fault]
    if not faulty:
        return None
    reasons = [
        f"{f'Rank {each.rank} on {each.host}: ' if each.world_size > 1 else ''}{each.device_fault}".removesuffix(".")
        for each in faulty[:_MAX_FAULTS_NAMED]
    ]
    hosts = list(dict.fromkeys(each.host for each in faulty)) if len(run.nodes) > 1 else []
    return DeviceFault(". ".join(reasons), hosts, Device.from_json(faulty[0].device) if faulty[0].device else None)


def _replica_split(trace: StoredTrace, summaries: list[Summary], engine: EngineSettings | None) -> ReplicaSplit | None:
    """Compare the ranks that must hold the same bits, as the engine or a script's own ranks declare them."""
    by_rank = {summary.rank: summary for summary in summaries}
    if len(by_rank) < len(summaries):
        return None
    found: list[tuple[list[int], ReplicaSplit | None]] = []
    if engine and not trace.run.workload.is_script and engine.replicated_kinds:
        trainers = [rank for rank in by_rank if rank < engine.trainers]
        found.append((trainers, find_split(trace, trainers, engine.replicated_kinds)))
    for ranks, weights in _replicated_weights(summaries).items():
        present = [rank for rank in ranks if rank in by_rank]
        found.append((present, find_split_of_weights(trace, present, weights)))
    splits = [
        replace(split, unlike=_unlike([by_rank[rank] for rank in ranks], with_data=False))
        for ranks, split in found
        if split
    ]
    return min(splits, key=lambda split: split.divergence.step, default=None)


def _replicated_weights(summaries: list[Summary]) -> dict[tuple[int, ...], set[str]]:
    """Map each group of ranks to the weights that all of them say are replicated."""
    groups: dict[tuple[int, ...], set[str]] = {}
    for group in (group for summary in summaries for group in summary.replicas):
        ranks, weights = tuple(group["ranks"]), set(group["weights"])
        groups[ranks] = groups.get(ranks, weights) & weights
    return groups


def complete_run(draft: Run, results: list[RankResult], *, warmup: int, engine: EngineSettings | None = None) -> Run:
    """Fill in `draft` from what each process recorded."""
    if not results:
        return replace(draft, status="incomplete", error=_NO_STEP) if draft.complete else draft
    summaries = [each.summary for each in results]
    lead = summaries[0]
    steps = min(len(each.step_times_ms) for each in results)
    ranks = [_with_place(each, engine) for each in results]
    status, error = _outcome(draft, summaries, steps)
    if status == "complete" and not any(rank.tensors for rank in ranks):
        status, error = "incomplete", "no tensor was recorded"
    losses = [_mean(of_ranks) for of_ranks in zip(*(each.losses for each in results), strict=False)]
    # A server's step is mostly waiting, also for the workers' evaluation.
    timed = [each.step_times_ms[:steps] for each, rank in zip(results, ranks, strict=True) if rank.role is None]
    times = [max(of_ranks) for of_ranks in zip(*timed, strict=True)]
    seen = [rank.rank for rank in ranks]
    recorded_ranks = seen if status == "complete" and len(seen) < lead.world_size else None
    other_ranks = {"other_ranks": _unlike(summaries)} if lead.world_size > 1 else {}
    if lead.card is not None:
        other_ranks["rank_layout"] = _rank_layout(summaries)
    context = functools.reduce(Context.merged_with, (Context.from_json(each.context) for each in summaries))
    notes = list(dict.fromkeys(note for summary in summaries for note in summary.notes))
    last_step = lead.first_step + steps - 1
    if status == "complete" and lead.planned_steps and last_step < lead.planned_steps:
        notes.append(f"The training ended at step {last_step:,} of the {lead.planned_steps:,} that were asked for.")
    if not draft.workload.is_strict:
        context = replace(context, relaxed_flags=[])
    elif context.relaxed_flags:
        notes.append(f"The training relaxed torch's determinism, with {' and '.join(context.relaxed_flags)}.")
    has_nonfinite_loss = step_of_nonfinite_loss(losses, lead.first_step) is not None
    is_nonfinite = has_nonfinite_loss or any(each.nonfinite_weights for each in results)
    unfinished = {UNFINISHED: True} if status != "complete" and INSTALLED in lead.platform else {}
    return replace(
        draft,
        status=status,
        error=error,
        workload=WorkloadSpec(
            draft.workload, ranks=lead.world_size, recorded_ranks=recorded_ranks, first_step=lead.first_step
        ),
        platform=Platform(lead.platform | other_ranks | unfinished | draft.platform),
        device=Device.from_json(lead.device),
        fingerprint=run_fingerprint(ranks),
        first_step=lead.first_step,
        last_step=last_step,
        ranks=ranks,
        losses=losses,
        step_times_ms=times,
        metrics=_metrics(draft, summaries, losses, times[warmup:] or times),
        epochs=lead.epochs,
        context=context,
        nonfinite=is_nonfinite,
        first_nonfinite=earliest([each.first_nonfinite for each in results]) if is_nonfinite else None,
        notes=notes,
    )


def _with_place(result: RankResult, engine: EngineSettings | None) -> Rank:
    """Add the rank's own device and role, where there are several ranks."""
    if result.summary.world_size == 1:
        return result.rank
    is_server = engine is not None and bool(engine.servers) and result.rank.rank >= engine.trainers
    return replace(result.rank, device=Device.from_json(result.summary.device), role="server" if is_server else None)


def _rank_layout(summaries: list[Summary]) -> str:
    """List the ranks' cards in order, host by host, as in `0,1 | 0,1`. NCCL's rings follow from it."""
    by_host = itertools.groupby(summaries, lambda summary: summary.host)
    return " | ".join(",".join(str(summary.card) for summary in ranks) for _, ranks in by_host)


def _unlike(summaries: list[Summary], *, with_data: bool = True) -> str | None:
    """Say how the platforms of the other ranks differ from the first's."""
    lead = summaries[0].platform
    ignored = [FieldKind.NOTE] if with_data else [FieldKind.NOTE, FieldKind.DATA]
    differences = [
        f"rank {summary.rank} has {name}={value}"
        for summary in summaries[1:]
        for name, value in summary.platform.items()
        if lead.get(name, value) != value and field_kind(name) not in ignored
    ]
    return "; ".join(differences) or None


def _trainers(processes: list[tuple[Summary, Path]]) -> list[tuple[Summary, Path]]:
    """Leave out a process that only called a model, if another process of its rank trained."""
    stepped = {spool for _, spool in processes if any("time_ms" in block for block in read_blocks(spool))}
    trained_ranks = {summary.rank for summary, spool in processes if spool in stepped}
    return [(summary, spool) for summary, spool in processes if spool in stepped or summary.rank not in trained_ranks]


def _outcome(draft: Run, summaries: list[Summary], steps: int) -> tuple[Status, str | None]:
    """Return the status and the error. A complete run has every rank once, and each took steps and ended in order."""
    lead = summaries[0]
    # A process that was stopped from outside may have ended in any way, also in order.
    if draft.status in ("timed_out", "incomplete"):
        return draft.status, draft.error
    for summary in summaries:
        if summary.status not in (None, "complete"):
            where = f"rank {summary.rank} on {summary.host}: " if summary.world_size > 1 else ""
            return cast(Status, summary.status), f"{where}{summary.error}"
    if not draft.complete:
        return draft.status, draft.error
    ranks = [summary.rank for summary in summaries]
    if not steps:
        return "incomplete", _NO_STEP
    if len(set(ranks)) < len(ranks):
        return "incomplete", "several processes trained under one rank. Record one training at a time"
    if len(ranks) not in (lead.world_size, lead.local_ranks):
        missing = sorted(set(range(lead.world_size)) - set(ranks))
        return "incomplete", f"nothing was recorded of rank {', '.join(map(str, missing[:8]))}"
    if unfinished := [summary.rank for summary in summaries if summary.status is None]:
        return "incomplete", f"rank {unfinished[0]} left without ending its trace"
    return "complete", None


def _metrics(draft: Run, summaries: list[Summary], losses: list[float | None], timed: list[float]) -> dict[str, Any]:
    lead = summaries[0]
    if lead.epochs:
        metrics = {name: value for name, value in lead.epochs[-1].items() if name not in ("epoch", "step")}
    else:
        metrics = {"train_loss": next((loss for loss in reversed(losses) if loss is not None), None)}
    metrics |= summarize_times(timed, "step_time")
    if lead.platform.get("device_type", "cpu") != "cpu":
        metrics |= summarize_times(timed, "device_time")
    if draft.workload.get("action") == "infer":
        metrics |= summarize_times(timed, "latency")
    batch_size, mean = draft.workload.get("batch_size"), metrics["step_time_mean_ms"]
    metrics["throughput"] = batch_size * 1000 / mean if batch_size and mean else None
    metrics |= {"dataset": None, **lead.metrics, "device_name": lead.device.get("model")}
    for name in ("peak_host_memory_bytes", "peak_device_memory_bytes"):
        metrics[name] = max(filter(None, (summary.metrics.get(name) for summary in summaries)), default=None)
    return metrics


def _mean(losses: Sequence[float | None]) -> float | None:
    seen = [loss for loss in losses if loss is not None]
    return sum(seen) / len(seen) if seen else None
