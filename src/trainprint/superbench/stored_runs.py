"""Converts stored runs into SuperBench's results, with its metric names."""

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainprint.core.errors import UsageError
from trainprint.metrics.sampling import is_sample_step
from trainprint.metrics.summary import summarize_times
from trainprint.store.records import Run
from trainprint.store.store import Store
from trainprint.superbench.outputs import write_text

_BENCHMARK = "model-benchmarks:example:determinism"
_RETURN_CODES = {"complete": 0, "timed_out": 124}
_BAD_RESULT, _RUNTIME_ERROR = 3, 4
_PERCENTILES = {"50": "p50", "90": "p90", "95": "p95", "99": "p99", "99.9": "p99_9"}
_MODEL_OPTIONS = (
    *("seq_len", "hidden_size", "num_classes", "input_size", "num_layers"),
    *("num_hidden_layers", "num_attention_heads", "intermediate_size"),
)
# Each part has 48 bits, which both a float and a spreadsheet's 15 digits hold exactly.
_FINGERPRINT_PARTS, _PART_DIGITS = 3, 12


@dataclass(frozen=True)
class Result:
    run: Run
    prefix: str
    metrics: dict[str, float | None]
    per_step: dict[str, list[float]]


def newest_results(store: Store) -> list[Result]:
    """Return the newest run of each benchmark on each node and device.

    Reruns are left out, since they would hide the original fault. A damaged run raises, so no older one replaces it.
    """
    runs = (run for run in map(store.run, store.ids("runs")) if run.rerun_of is None)
    newest = {(run.node, _device(run), _prefix(run)): run for run in runs}
    # A run that failed before it found its device counts for all devices of its node, until there is a newer run.
    latest = {(node, prefix): run for (node, _, prefix), run in sorted(newest.items(), key=lambda item: item[1].run)}
    kept = [
        run
        for (node, device, prefix), run in newest.items()
        if run is latest[node, prefix] or (device and _device(latest[node, prefix]))
    ]
    if not kept:
        raise UsageError(f"the store '{store.location}' has no runs")
    return list(map(result_of, kept))


def result_of(run: Run) -> Result:
    warmup = (run.settings or {}).get("warmup", 1)
    code = _RETURN_CODES.get(run.status, _RUNTIME_ERROR) or (_BAD_RESULT if run.nonfinite or run.dry else 0)
    metrics: dict[str, float | None] = {"return_code": code}
    if not run.complete:
        return Result(run, _prefix(run), metrics, {})
    per_step = _timings(run, run.step_times_ms[warmup:] or run.step_times_ms)
    for name, values in per_step.items():
        metrics[name] = statistics.fmean(values)
        if run.workload.get("action") == "infer":
            figures = summarize_times(values, "of")
            metrics |= {f"{name}_{theirs}": figures[f"of_{ours}_ms"] for theirs, ours in _PERCENTILES.items()}
    metrics |= {f"deterministic_{name}_rank0": value for name, value in _determinism(run, warmup).items()}
    return Result(run, _prefix(run), metrics, per_step)


def by_node(results: Sequence[Result]) -> dict[str, dict[str, float | None]]:
    """Group the metrics by node. Several results of one name get a numeric suffix, like SuperBench's ranks."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.run.node, result.prefix), []).append(result)
    lines: dict[str, dict[str, float | None]] = {}
    for (node, prefix), group in groups.items():
        for rank, result in enumerate(sorted(group, key=lambda each: (len(_device(each.run)), _device(each.run)))):
            suffix = f":{rank}" if len(group) > 1 else ""
            lines.setdefault(node, {}).update({f"{prefix}/{name}{suffix}": x for name, x in result.metrics.items()})
    return lines


def write_results(results: Sequence[Result], folder: Path) -> list[Path]:
    summary, full = folder / "results-summary.jsonl", folder / "results-full.json"
    write_text(summary, (json.dumps({**metrics, "node": node}) + "\n" for node, metrics in by_node(results).items()))
    objects = list(map(_full_record, results))
    write_text(full, [json.dumps(objects[0] if len(objects) == 1 else objects, indent=2)])
    return [summary, full]


def _prefix(run: Run) -> str:
    """Return the run's metric prefix. Precision and action become tags, so their fingerprints do not collide."""
    workload = run.workload
    if workload.get("model") == "dist-inference":
        return "dist-inference"
    tags = [workload.get("precision"), workload.get("action")]
    tagged = "".join(f":{tag}" for tag in tags if tag not in (None, "fp32", "train"))
    return f"{_BENCHMARK}{tagged}/pytorch-{re.sub(r'[^A-Za-z0-9_.-]+', '_', run.name)[:200]}"


def _device(run: Run) -> str:
    return run.device.name or ""


def _timings(run: Run, times: list[float]) -> dict[str, list[float]]:
    if run.workload.get("model") == "dist-inference":
        return {"step_times": times}
    action = "inference" if run.workload.get("action") == "infer" else "train"
    stem, batch_size = f"{run.workload.get('precision', 'fp32')}_{action}", run.workload.get("batch_size")
    rates = {f"{stem}_throughput": [batch_size * 1000 / time for time in times]} if batch_size else {}
    return {f"{stem}_step_time": times, **rates}


def _determinism(run: Run, warmup: int) -> dict[str, float | None]:
    assert run.fingerprint is not None
    frequency = run.workload.get("check_frequency", 1)
    every_step = range(run.first_step, run.last_step + 1)
    steps = [step for step in every_step if is_sample_step(step, warmup, frequency)] or [run.last_step]
    losses = [loss for step in steps if (loss := run.losses[step - run.first_step]) is not None]
    config = {
        "batch_size": run.workload.get("batch_size"),
        "num_steps": run.last_step - warmup,
        "num_warmup": warmup,
        "deterministic_seed": run.workload.get("seed"),
        "check_frequency": frequency,
        **{name: run.workload.get(f"workload.{name}") for name in _MODEL_OPTIONS},
    }
    parts = [run.fingerprint[part * _PART_DIGITS :][:_PART_DIGITS] for part in range(_FINGERPRINT_PARTS)]
    metrics = {
        "loss": sum(losses) / len(losses) if losses else None,
        "act_mean": run.metrics.get("first_logits_mean"),
        "step": statistics.fmean(steps),
        "check_count": len(steps),
        **{f"fingerprint_{number}": int(part, 16) for number, part in enumerate(parts)},
        **{f"config_{name}": value for name, value in config.items()},
    }
    return {name: value for name, value in metrics.items() if value is not None}


def _full_record(result: Result) -> dict[str, Any]:
    run = result.run
    ended = run.started + timedelta(milliseconds=sum(run.step_times_ms))
    is_micro = result.prefix == "dist-inference"
    return {
        "name": "pytorch-dist-inference" if is_micro else result.prefix.rpartition("/")[2],
        "type": "micro" if is_micro else "model",
        "run_count": 1,
        "return_code": result.metrics["return_code"],
        "start_time": f"{run.started:%Y-%m-%d %H:%M:%S}",
        "end_time": f"{ended:%Y-%m-%d %H:%M:%S}",
        "raw_data": {name: [values] for name, values in result.per_step.items()},
        "result": {name: [value] for name, value in result.metrics.items()},
        "reduce_op": dict.fromkeys(result.metrics),
        "node": run.node,
    }
