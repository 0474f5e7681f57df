"""A run's sketches and measured noise, which are what `diff` needs of it. They are kept beside its fingerprint."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from trainprint.core.errors import DamagedFileError
from trainprint.core.ladder import POOLED_SIZE, ROUNDING, SKETCH_SIZE, Rung
from trainprint.store import parquet
from trainprint.store.store import MAX_RECORD_BYTES, Store

FILE_PATTERN = r"(?:native|fp64)(?:-noise)?\.parquet"
_FILES = ("native", "native-noise", "fp64", "fp64-noise")
_MAX_ROWS = 2_000_000
_ROWS_PER_GROUP = 100_000


class Key(NamedTuple):
    step: int
    kind: Literal["weight", "buffer", "gradient", "update", "input", "output"]
    """A weight or buffer is sketched as it starts, and from then on by its updates."""
    name: str
    """That of the tensor or, for an input or output, of the module."""
    rank: int = 0
    call: int = 0
    slot: int = 0
    """Which of a call's tensors it is."""
    width: int = 0
    """The length of an activation's rows."""
    is_evaluation: bool = False


@dataclass(frozen=True)
class Sketch:
    values: np.ndarray
    """Their length estimates the tensor's norm. An input inside a model has none."""
    rows: int
    columns: int
    dtype: str
    norm: float | None = None
    total: float = 0.0
    """The sum of the elements. An update's `values` would miss most of a change that moves them all alike.

    Among activations, only the model's inputs have it.
    """
    pooled: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """An activation's mean over its rows, which depends neither on their order nor on how they were split."""
    parts: int = 1
    """How many calls and ranks were added up."""
    weight_norm: float = 0.0
    """For an update, the norm of what it updates."""
    is_finite: bool = True
    is_outermost: bool = False
    draws: str = ""
    """Identifies the random numbers that the model had drawn in the step. It is empty if there were none."""
    source: str | None = None


@dataclass(frozen=True)
class Sketches:
    """One rung of one run. `rows` are in the order of execution, kind by kind."""

    rows: dict[Key, Sketch] = field(default_factory=dict)
    precision: str = "fp64"
    """The coarsest that the training asks for, through its weights, autocast or torch's flags."""
    optimizers: int = 0
    is_compiled: bool = False
    unreadable: list[str] = field(default_factory=list)
    flat_shards: int = 0
    """Over how many ranks the first FSDP has cut its flattened weights, or 0. Such a shard has no coordinates."""
    failure: str | None = None
    """Why the rung could not run."""


class NoiseSize(NamedTuple):
    """How far rounding moves a sketch's `values` and its `pooled`."""

    values: float
    pooled: float = 0.0


Noise = dict[Key, NoiseSize]
_INTEGERS = ("step", "rank", "call", "slot", "width", "rows", "columns", "parts")
_TYPES = {
    **dict.fromkeys(_INTEGERS, pa.int64()),
    **dict.fromkeys(("kind", "name", "dtype", "draws", "source"), pa.string()),
    **dict.fromkeys(("is_evaluation", "is_finite", "is_outermost"), pa.bool_()),
    **dict.fromkeys(("norm", "total", "weight_norm", "values_noise", "pooled_noise"), pa.float64()),
    **dict.fromkeys(("values", "pooled"), pa.list_(pa.float64())),
}
_SKETCH_FIELDS = [each.name for each in fields(Sketch)]


def sketch_paths(store: Store, run_id: str) -> list[str]:
    stored = store.files.names(f"sketches/{run_id}")
    return [_path(run_id, name) for name in _FILES if f"{name}.parquet" in stored]


def is_calibrated(store: Store, run_id: str) -> bool:
    """Say whether `diff` can use the run without replaying it. Where fp64 could not run, there is no noise of it."""
    return {_path(run_id, name) for name in _FILES[:3]} <= set(sketch_paths(store, run_id))


def write_sketches(store: Store, run_id: str, rung: Rung, sketches: Sketches) -> None:
    rows = [key._asdict() | vars(sketch) for key, sketch in sketches.rows.items()]
    facts = {name: value for name, value in vars(sketches).items() if name != "rows"}
    # The first row holds what is true of the whole rung, and nothing else.
    table = _table([{}, *rows], [*Key._fields, *_SKETCH_FIELDS])
    table = table.append_column("facts", pa.array([json.dumps(facts), *[None] * len(rows)], pa.string()))
    store.files.create(_path(run_id, rung), parquet.encode(table, rows_per_group=_ROWS_PER_GROUP))


def write_noise(store: Store, run_id: str, rung: Rung, noise: Noise) -> None:
    rows = [key._asdict() | {"values_noise": size.values, "pooled_noise": size.pooled} for key, size in noise.items()]
    table = _table(rows, [*Key._fields, "values_noise", "pooled_noise"])
    store.files.create(_path(run_id, f"{rung}-noise"), parquet.encode(table))


def read_sketches(store: Store, run_id: str, rung: Rung) -> Sketches | None:
    if (rows := _read(store, path := _path(run_id, rung))) is None:
        return None
    try:
        sketches = Sketches({_key(row): _sketch(row) for row in rows[1:]}, **json.loads(rows[0]["facts"]))
        ROUNDING[sketches.precision]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{store.full_path(path)} holds no sketches: {error!r}") from error
    return sketches


def read_noise(store: Store, run_id: str, rung: Rung) -> Noise | None:
    if (rows := _read(store, path := _path(run_id, f"{rung}-noise"))) is None:
        return None
    try:
        return {_key(row): NoiseSize(float(row["values_noise"]), float(row["pooled_noise"])) for row in rows}
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{store.full_path(path)} holds no measured noise: {error!r}") from error


def vet_sketches(store: Store, run_id: str) -> None:
    """Raise DamagedFileError unless each of the run's files can be read."""
    for rung in ("native", "fp64"):
        read_sketches(store, run_id, rung)
        read_noise(store, run_id, rung)


def _path(run_id: str, name: str) -> str:
    return f"sketches/{run_id}/{name}.parquet"


def _table(rows: list[dict[str, Any]], columns: list[str]) -> pa.Table:
    return pa.table({name: pa.array([row.get(name) for row in rows], _TYPES[name]) for name in columns})


def _read(store: Store, path: str) -> list[dict[str, Any]] | None:
    if not store.files.exists(path):
        return None
    table = parquet.decode_bounded(store.read_bytes(path, MAX_RECORD_BYTES), store.full_path(path), _MAX_ROWS)
    rows: list[dict[str, Any]] = table.to_pylist()
    return rows


def _key(row: dict[str, Any]) -> Key:
    return Key(*(row[name] for name in Key._fields))


def _sketch(row: dict[str, Any]) -> Sketch:
    values, pooled = np.array(row["values"], float), np.array(row["pooled"], float)
    if len(values) not in (0, SKETCH_SIZE) or len(pooled) not in (0, POOLED_SIZE) or row["rows"] * row["columns"] < 1:
        raise ValueError("a sketch has the wrong size")
    return replace(Sketch(**{name: row[name] for name in _SKETCH_FIELDS}), values=values, pooled=pooled)
