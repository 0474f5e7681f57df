"""From the spools that a job's processes left to a run, with its traces stored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from trainprint.comparison.replicas import find_split
from trainprint.core.engine_settings import EngineSettings
from trainprint.ingest.traces import write_trace
from trainprint.metrics.summary import summarize_times
from trainprint.recorder.spool import Summary, read_blocks, read_summaries
from trainprint.store.records import Run, Status
from trainprint.store.store import Store
from trainprint.store.traces import run_fingerprint

_NO_STEP = (
    "no optimizer step was seen. If this is a script, it must call a torch optimizer's step() outside compiled code, "
    "in a Python that is not started with -E, -I or -S"
)


def ingest_run(store: Store, folder: Path, draft: Run, *, warmup: int, engine: EngineSettings | None = None) -> Run:
    """Completes `draft`, whose status says how the processes ended. The caller stores the run."""
    processes = _trainers(read_summaries(folder))
    summaries = [summary for summary, _ in processes]
    if not processes:
        return replace(draft, status="incomplete", error=_NO_STEP) if draft.complete else draft
    traces = [write_trace(store, summary, spool, draft.run) for summary, spool in processes]
    lead = summaries[0]
    steps = min(len(trace.step_times_ms) for trace in traces)
    status, error = _outcome(draft, summaries, steps)
    ranks = [trace.entry for trace in traces]
    for entry, summary in zip(ranks, summaries, strict=True) if lead.world_size > 1 else ():
        entry["device"] = summary.device
        if engine and engine.servers and summary.rank >= engine.trainers:
            entry["role"] = "server"
    losses = [_mean(of_ranks) for of_ranks in zip(*(trace.losses for trace in traces), strict=False)]
    # A server's step is mostly waiting, also for the workers' evaluation.
    timed = [trace.step_times_ms[:steps] for trace in traces if "role" not in trace.entry]
    times = [max(of_ranks) for of_ranks in zip(*timed, strict=True)]
    if not any(rank["tensors"] for rank in ranks) and status == "complete":
        status, error = "incomplete", "no tensor was recorded"
    seen = [summary.rank for summary in summaries]
    workload = draft.workload | {
        "ranks": lead.world_size,
        "recorded_ranks": seen if status == "complete" and len(seen) < lead.world_size else None,
        "first_step": lead.first_step,
    }
    return replace(
        draft,
        status=status,
        error=error,
        workload=workload,
        platform=lead.platform | ({"other_ranks": _unlike(summaries)} if lead.world_size > 1 else {}) | draft.platform,
        replica_split=_replica_split(store, engine, ranks, summaries, lead.first_step + steps - 1),
        device=lead.device,
        fingerprint=run_fingerprint(ranks),
        first_step=lead.first_step,
        last_step=lead.first_step + steps - 1,
        ranks=ranks,
        losses=losses,
        step_times_ms=times,
        metrics=_metrics(draft, summaries, losses, times[warmup:] or times),
        epochs=lead.epochs,
        nonfinite=any(trace.nonfinite_weights for trace in traces)
        or any(loss is not None and not math.isfinite(loss) for loss in losses),
        notes=list(dict.fromkeys(note for summary in summaries for note in summary.notes)),
    )


def _unlike(summaries: list[Summary]) -> str | None:
    """How the platforms of the other ranks differ from the first's."""
    lead = summaries[0].platform
    differences = [
        f"rank {summary.rank} has {name}={value}"
        for summary in summaries[1:]
        for name, value in summary.platform.items()
        if lead.get(name, value) != value
    ]
    return "; ".join(differences) or None


def _replica_split(
    store: Store, engine: EngineSettings | None, ranks: list[dict[str, Any]], summaries: list[Summary], last_step: int
) -> dict[str, Any] | None:
    if engine is None:
        return None
    replicas = [entry for entry in ranks if entry["rank"] < engine.trainers]
    if len(replicas) < 2 or not engine.replicated_kinds:
        return None
    split = find_split(store, replicas, engine.replicated_kinds, last_step)
    return split and split | {"unlike": _unlike(summaries[: len(replicas)])}


def _trainers(processes: list[tuple[Summary, Path]]) -> list[tuple[Summary, Path]]:
    """Leaves out a helper process that only called a model, where another of its rank trained."""
    stepped = {spool for _, spool in processes if any("time_ms" in block for block in read_blocks(spool))}
    trained_ranks = {summary.rank for summary, spool in processes if spool in stepped}
    return [(summary, spool) for summary, spool in processes if spool in stepped or summary.rank not in trained_ranks]


def _outcome(draft: Run, summaries: list[Summary], steps: int) -> tuple[Status, str | None]:
    """Complete only if every expected rank is there once, took steps, and ended in order."""
    lead = summaries[0]
    if draft.status == "timed_out":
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
