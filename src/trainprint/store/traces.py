"""Traces in the store: sealed from a recorder's spool, named by their hash, and read back a step at a time."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainprint.fingerprint.digest_value import DIGEST_BYTES
from trainprint.fingerprint.spool import Summary, read_blocks
from trainprint.store import parquet
from trainprint.store.records import new_id
from trainprint.store.store import Store, hashed_path

_KEY_SCHEMA = pa.schema(
    [("kind", pa.string()), ("tensor", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64()))]
)
TRACE_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        *_KEY_SCHEMA,
        ("digest", pa.binary(DIGEST_BYTES)),
        ("norm", pa.float64()),
        ("nonfinite", pa.int64()),
    ]
)
RNG_SCHEMA = pa.schema([("step", pa.int64()), ("generator", pa.string()), ("digest", pa.string())])
_ROWS_PER_GROUP = 1 << 15
_STEPS_PER_GROUP = 1 << 11
_KEY_HASH_BYTES = 16


@dataclass
class SealedTrace:
    entry: dict[str, Any] = field(default_factory=dict)
    """This rank's item of `Run.ranks`."""
    losses: list[float | None] = field(default_factory=list)
    step_times_ms: "array[float]" = field(default_factory=lambda: array("d"))
    nonfinite_weights: bool = False


def seal(store: Store, summary: Summary, spool: Path, run_id: str | None = None) -> SealedTrace:
    """Turns one process's spool into its trace and rng files, in bounded memory."""
    sealer = _Sealer(summary)
    with tempfile.TemporaryDirectory(dir=spool.parent) as folder:
        trace_file, rng_file = Path(folder, "trace"), Path(folder, "rng")
        with (
            trace_file.open("w+b") as trace_out,
            rng_file.open("w+b") as rng_out,
            parquet.table_writer(trace_out, TRACE_SCHEMA) as traces,
            parquet.table_writer(rng_out, RNG_SCHEMA) as generators,
        ):
            for block in read_blocks(spool):
                if sealer.take(block):
                    sealer.flush(traces, generators)
            sealer.flush(traces, generators)
        sealed = sealer.finish()
        owner = run_id or new_id()
        store.add_shared(hashed_path("traces", sealed.entry["trace"]), trace_file, owner)
        store.add_shared(hashed_path("rng", sealed.entry["rng"]), rng_file, owner)
    return sealed


def key_hash(key: list[Any]) -> bytes:
    """Of a row's kind, tensor, dtype and shape."""
    return hashlib.sha256(json.dumps(key).encode()).digest()[:_KEY_HASH_BYTES]


def hashed_rows(steps: np.ndarray, key_hashes: np.ndarray, digests: np.ndarray) -> bytes:
    """What a rank's fingerprint is the SHA-256 of."""
    return np.hstack([steps.astype("<i8").view(np.uint8).reshape(-1, 8), key_hashes, digests]).tobytes()


def trace_name(fingerprint: str, sized_rows_hash: bytes) -> str:
    """Equal digests with norms at other steps make another file."""
    return hashlib.sha256(fingerprint.encode() + sized_rows_hash).hexdigest()


def rng_line(step: int, generator: str, digest: str) -> bytes:
    return f"{step} {generator} {digest}\n".encode()


class _Sealer:
    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._sealed = SealedTrace()
        self._keys: list[list[Any]] = []
        self._key_hashes = bytearray()
        self._final_sizes = {(key, bytes.fromhex(digest)): size for key, digest, *size in summary.final_sizes}
        self._fingerprint, self._sized_rows, self._rng_hash = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
        self._written = 0
        self._reset()

    def take(self, block: dict[str, Any]) -> bool:
        """True when enough is held to write a row group."""
        step = block["step"]
        for key in block.get("keys", ()):
            self._keys.append(key)
            self._key_hashes += key_hash(key)
        ids, digests = block["ids"], bytes.fromhex(block["digests"])
        sizes = {row: size for row, *size in block.get("sizes", ())}
        if step == self._summary.last_step:
            for row, key in enumerate(ids):
                if size := self._final_sizes.get((key, digests[row * DIGEST_BYTES : (row + 1) * DIGEST_BYTES])):
                    sizes[row] = size
        for row, size in sorted(sizes.items()):
            self._sizes[len(self._ids) + row] = size
            self._sized_rows.update(b"%d," % (self._written + len(self._ids) + row))
            self._sealed.nonfinite_weights |= bool(size[1]) and self._keys[ids[row]][0] == "weight"
        self._steps.extend([step] * len(ids))
        self._ids.extend(ids)
        self._digests += digests
        for generator, digest in block.get("rng", {}).items():
            self._rng.append({"step": step, "generator": generator, "digest": digest})
            self._rng_hash.update(rng_line(step, generator, digest))
        if "time_ms" in block:
            self._sealed.losses.append(block["loss"])
            self._sealed.step_times_ms.append(block["time_ms"])
        return len(self._ids) >= _ROWS_PER_GROUP or len(self._rng) >= _STEPS_PER_GROUP

    def flush(self, traces: pq.ParquetWriter, generators: pq.ParquetWriter) -> None:
        if self._ids:
            traces.write_table(self._table())
        if self._rng:
            generators.write_table(pa.Table.from_pylist(self._rng, RNG_SCHEMA))
        self._written += len(self._ids)
        self._reset()

    def finish(self) -> SealedTrace:
        fingerprint = self._fingerprint.hexdigest()
        self._sealed.nonfinite_weights |= self._summary.nonfinite_weights
        self._sealed.entry = {
            "rank": self._summary.rank,
            "host": self._summary.host,
            "fingerprint": fingerprint,
            "tensors": self._written,
            "trace": trace_name(fingerprint, self._sized_rows.digest()),
            "rng": self._rng_hash.hexdigest(),
        }
        return self._sealed

    def _table(self) -> pa.Table:
        count = len(self._ids)
        steps, ids = np.array(self._steps, "<i8"), np.array(self._ids)
        digests = np.frombuffer(bytes(self._digests), np.uint8).reshape(count, DIGEST_BYTES)
        key_hashes = np.frombuffer(bytes(self._key_hashes), np.uint8).reshape(-1, _KEY_HASH_BYTES)
        self._fingerprint.update(hashed_rows(steps, key_hashes[ids], digests))

        used, positions = np.unique(ids, return_inverse=True)
        keys = pa.Table.from_pylist(
            [dict(zip(_KEY_SCHEMA.names, self._keys[key], strict=True)) for key in used], _KEY_SCHEMA
        ).take(positions)
        norms: list[float | None] = [None] * count
        nonfinite: list[float | None] = [None] * count
        for row, size in self._sizes.items():
            norms[row], nonfinite[row] = size
        digest_column = pa.Array.from_buffers(pa.binary(DIGEST_BYTES), count, [None, pa.py_buffer(digests)])
        return pa.table([steps, *keys.columns, digest_column, norms, nonfinite], schema=TRACE_SCHEMA)

    def _reset(self) -> None:
        self._steps: list[int] = []
        self._ids: list[int] = []
        self._digests = bytearray()
        self._sizes: dict[int, list[float]] = {}
        self._rng: list[dict[str, Any]] = []


def read_steps(store: Store, trace: str) -> Iterator[tuple[int, pa.Table]]:
    """Each recorded step with its rows, in execution order."""
    with store.open_verified(hashed_path("traces", trace)) as file:
        source = pq.ParquetFile(file, pre_buffer=False)
        held_step = 0
        held: list[pa.Table] = []
        for group in range(source.num_row_groups):
            table = source.read_row_group(group, use_threads=False)
            steps = table["step"].to_numpy()
            starts = [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist()]
            for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
                if held and steps[start] != held_step:
                    yield held_step, pa.concat_tables(held)
                    held = []
                held_step = int(steps[start])
                held.append(table.slice(start, end - start))
        if held:
            yield held_step, pa.concat_tables(held)


@dataclass(frozen=True)
class GeneratorStates:
    before: str | None
    """At the last recorded step before the one asked about."""
    after: str | None
    in_use: bool
    """The training drew from it at some time."""


def read_generators(store: Store, rng: str, step: int) -> dict[str, GeneratorStates]:
    table = store.read_table(hashed_path("rng", rng))
    generators = {}
    for name in table["generator"].unique().to_pylist():
        own = table.filter(pc.equal(table["generator"], name))
        steps, digests = own["step"].to_numpy(), own["digest"]
        earlier, at = np.flatnonzero(steps < step), np.flatnonzero(steps == step)
        before, after = (digests[int(rows[-1])].as_py() if len(rows) else None for rows in (earlier, at))
        generators[name] = GeneratorStates(before, after, in_use=len(digests.unique()) > 1)
    return generators
