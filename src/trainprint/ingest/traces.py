"""Turns the blocks that a recorder wrote into the rows of a trace."""

import hashlib
import tempfile
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainprint.core.places import FirstNonfinite, Rank
from trainprint.digests.value import DIGEST_BYTES
from trainprint.findings.nonfinite import NonfiniteSearch
from trainprint.findings.tally import Tally
from trainprint.recorder.sink import Summary
from trainprint.recorder.spool import read_blocks
from trainprint.store import parquet
from trainprint.store.store import Store, hashed_path
from trainprint.store.traces import (
    KEY_HASH_BYTES,
    KEY_SCHEMA,
    RNG_SCHEMA,
    SETTINGS_SCHEMA,
    TRACE_SCHEMA,
    hashed_rows,
    key_hash,
    rng_line,
    setting_line,
    trace_name,
)

TableWriter = Callable[[pa.Table], object]

_ROWS_PER_GROUP = 1 << 15
_STEPS_PER_GROUP = 1 << 11


@dataclass(frozen=True)
class RankResult:
    """What a run keeps of one process, beside its trace."""

    summary: Summary
    rank: Rank
    losses: list[float | None]
    step_times_ms: "array[float]"
    nonfinite_weights: bool
    tally: Tally
    first_nonfinite: FirstNonfinite | None


def write_trace(store: Store, summary: Summary, spool: Path, run_id: str) -> RankResult:
    """Turn one process's spool into its trace and rng files in the store, in bounded memory."""
    with tempfile.TemporaryDirectory(dir=spool.parent) as folder:
        trace_file, rng_file = Path(folder, "trace"), Path(folder, "rng")
        settings_file = Path(folder, "step-settings")
        with (
            trace_file.open("w+b") as trace_out,
            rng_file.open("w+b") as rng_out,
            settings_file.open("w+b") as settings_out,
            parquet.table_writer(settings_out, SETTINGS_SCHEMA) as settings,
            parquet.table_writer(trace_out, TRACE_SCHEMA) as traces,
            parquet.table_writer(rng_out, RNG_SCHEMA) as generators,
        ):
            builder = TraceBuilder(summary, traces.write_table, generators.write_table, settings.write_table)
            result = builder.build(read_blocks(spool))
        store.add_shared(hashed_path("traces", result.rank.trace), trace_file, run_id)
        store.add_shared(hashed_path("rng", result.rank.rng), rng_file, run_id)
        if result.rank.step_settings:
            store.add_shared(hashed_path("step-settings", result.rank.step_settings), settings_file, run_id)
        if summary.final_state and summary.final_state["ids"]:
            tables: list[pa.Table] = []
            name = TraceBuilder(Summary(), tables.append, tables.append).build([summary.final_state]).rank.trace
            (trace_file := Path(folder, "final")).write_bytes(parquet.encode(pa.concat_tables(tables)))
            store.add_shared(hashed_path("traces", name), trace_file, run_id)
            return replace(result, rank=replace(result.rank, final_state=name))
    return result


class TraceBuilder:
    """Hashes one process's blocks, and hands on their rows one row group at a time."""

    def __init__(
        self,
        summary: Summary,
        write_rows: TableWriter,
        write_generators: TableWriter,
        write_settings: TableWriter | None = None,
    ) -> None:
        self._summary, self._write_rows, self._write_generators = summary, write_rows, write_generators
        self._write_settings, self._settings_hash, self._has_settings = write_settings, hashlib.sha256(), False
        self._losses: list[float | None] = []
        self._step_times_ms = array("d")
        self._nonfinite_weights = summary.nonfinite_weights
        self._keys: list[list[Any]] = []
        self._tally, self._search = Tally(self._keys), NonfiniteSearch()
        self._key_hashes = bytearray()
        self._final_sizes = {(key, bytes.fromhex(digest)): size for key, digest, *size in summary.final_stats}
        self._fingerprint, self._sized_rows, self._rng_hash = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
        self._written = 0
        self._reset()

    def build(self, blocks: Iterable[dict[str, Any]]) -> RankResult:
        for block in blocks:
            self._add(block)
            if len(self._ids) >= _ROWS_PER_GROUP or max(len(self._rng), len(self._settings)) >= _STEPS_PER_GROUP:
                self._flush()
        self._flush()
        summary, fingerprint = self._summary, self._fingerprint.hexdigest()
        trace = trace_name(fingerprint, self._sized_rows.digest())
        rank = Rank(summary.rank, summary.host, fingerprint, self._written, trace, self._rng_hash.hexdigest())
        if self._has_settings:
            rank = replace(rank, step_settings=self._settings_hash.hexdigest())
        first = self._search.first(summary.rank, summary.facts, summary.first_step, self._losses)
        return RankResult(summary, rank, self._losses, self._step_times_ms, self._nonfinite_weights, self._tally, first)

    def _add(self, block: dict[str, Any]) -> None:
        step = block["step"]
        for key in block.get("keys", ()):
            self._keys.append(key)
            self._key_hashes += key_hash(key)
        ids, digests = block["ids"], bytes.fromhex(block["digests"])
        if len(digests) != len(ids) * DIGEST_BYTES or max(ids, default=-1) >= len(self._keys):
            # An exception from a signal handler broke the recorder off in the middle of this block.
            ids, digests, block = [], b"", block | {"sizes": ()}
        sizes = {row: size for row, *size in block.get("sizes", ())}
        if step == self._summary.last_step:
            for row, key in enumerate(ids):
                if size := self._final_sizes.get((key, digests[row * DIGEST_BYTES : (row + 1) * DIGEST_BYTES])):
                    sizes[row] = size
        for row, size in sorted(sizes.items()):
            self._sizes[len(self._ids) + row] = size
            self._sized_rows.update(b"%d," % (self._written + len(self._ids) + row))
            self._nonfinite_weights |= bool(size[1]) and self._keys[ids[row]][0] == "weight"
        if sizes:
            keys = self._keys
            self._search.add(
                step, [(keys[ids[row]][0], keys[ids[row]][1], *size) for row, size in sorted(sizes.items())]
            )
        self._steps.extend([step] * len(ids))
        self._ids.extend(ids)
        self._digests += digests
        for generator, digest in block.get("rng", {}).items():
            self._rng.append({"step": step, "generator": generator, "digest": digest})
            self._rng_hash.update(rng_line(step, generator, digest))
        for setting, value in block.get("settings", {}).items():
            self._settings.append({"step": step, "setting": setting, "value": value})
            self._settings_hash.update(setting_line(step, setting, value))
        if "time_ms" in block:
            self._losses.append(block["loss"])
            self._step_times_ms.append(block["time_ms"])

    def _flush(self) -> None:
        if self._ids:
            self._write_rows(self._table())
        if self._rng:
            self._write_generators(pa.Table.from_pylist(self._rng, RNG_SCHEMA))
        if self._settings and self._write_settings:
            self._write_settings(pa.Table.from_pylist(self._settings, SETTINGS_SCHEMA))
            self._has_settings = True
        self._written += len(self._ids)
        self._reset()

    def _table(self) -> pa.Table:
        count = len(self._ids)
        steps, ids = np.array(self._steps, "<i8"), np.array(self._ids)
        digests = np.frombuffer(bytes(self._digests), np.uint8).reshape(count, DIGEST_BYTES)
        key_hashes = np.frombuffer(bytes(self._key_hashes), np.uint8).reshape(-1, KEY_HASH_BYTES)
        self._fingerprint.update(hashed_rows(steps, key_hashes[ids], digests))
        self._tally.add(steps, ids, digests)

        used, positions = np.unique(ids, return_inverse=True)
        keys = pa.Table.from_pylist(
            [dict(zip(KEY_SCHEMA.names, self._keys[key], strict=True)) for key in used], KEY_SCHEMA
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
        self._settings: list[dict[str, Any]] = []
