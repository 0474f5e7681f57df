"""Adds up the sketches that a job's processes left, over shards and ranks."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainprint.core.ladder import SKETCH_FILE, coarsest
from trainprint.store.sketches import Key, Sketch, Sketches

Row = dict[str, Any]


def read_job_sketches(folder: Path) -> Sketches | None:
    paths = sorted(folder.glob(SKETCH_FILE.format(rank="*")), key=lambda path: (len(path.name), path.name))
    documents = [json.loads(path.read_text()) for path in paths]
    if not documents:
        return None
    parts: dict[Key, list[Row]] = {}
    for document in documents:
        for row in document["rows"]:
            parts.setdefault(_key(row), []).append(row)
    rows = {key: (_activation if key.call else _parameter)(each) for key, each in parts.items()}
    return Sketches(
        _with_updates(rows),
        coarsest(*(document["precision"] for document in documents)),
        max(document["optimizers"] for document in documents),
        any(document["is_compiled"] for document in documents),
        sorted({name for document in documents for name in document["unreadable"]}),
        sum(document["is_flattened"] for document in documents),
    )


def _key(row: Row) -> Key:
    if "module" not in row:
        return Key(row["step"], row["kind"], row["name"], row["rank"])
    return Key(
        row["step"], row["kind"], row["module"], 0, row["call"], row["slot"], row["columns"], row["is_evaluation"]
    )


def _parameter(shards: list[Row]) -> Sketch:
    squares = [shard["squares"] for shard in shards]
    return Sketch(
        np.sum([shard["values"] for shard in shards], axis=0),
        shards[0]["rows"],
        shards[0]["columns"],
        shards[0]["dtype"],
        norm=None if None in squares else math.sqrt(sum(squares)),
        total=sum(shard["total"] for shard in shards),
        is_finite=all(shard["is_finite"] for shard in shards),
        draws=_draws(shards),
    )


def _activation(ranks: list[Row]) -> Sketch:
    first, rows = ranks[0], sum(rank["rows"] for rank in ranks)
    has_values = first["kind"] == "output" or first["is_outermost"]
    is_batch = first["kind"] == "input" and first["is_outermost"]
    return Sketch(
        np.sum([rank["values"] for rank in ranks], axis=0) if has_values else np.zeros(0),
        rows,
        first["columns"],
        first["dtype"],
        norm=math.sqrt(sum(rank["squares"] for rank in ranks)),
        total=sum(rank["total"] for rank in ranks) if is_batch else 0.0,
        pooled=np.sum([rank["pooled"] for rank in ranks], axis=0) / rows,
        parts=sum(rank["parts"] for rank in ranks),
        is_finite=all(rank["is_finite"] for rank in ranks),
        is_outermost=first["is_outermost"],
        draws=_draws(ranks),
        source=first["source"],
    )


def _draws(ranks: list[Row]) -> str:
    return " ".join(dict.fromkeys(rank["draws"] for rank in ranks)).strip()


def _with_updates(rows: dict[Key, Sketch]) -> dict[Key, Sketch]:
    """Replace each later state of a tensor by its change since the state before. Sketches are linear."""
    latest: dict[tuple[str, int], Sketch] = {}
    result = {}
    for key, sketch in sorted(rows.items(), key=lambda item: item[0].step):
        if key.kind not in ("weight", "buffer"):
            result[key] = sketch
            continue
        before, latest[key.name, key.rank] = latest.get((key.name, key.rank)), sketch
        if before is None:
            result[key] = sketch
        elif (before.norm, before.total) != (sketch.norm, sketch.total) or (before.values != sketch.values).any():
            result[key._replace(kind="update")] = replace(
                sketch,
                values=sketch.values - before.values,
                total=sketch.total - before.total,
                norm=None,
                weight_norm=sketch.norm or 0.0,
            )
    return result
