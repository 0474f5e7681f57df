"""Traces in the store: their columns, the hashes that name them, and reading them one step at a time."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainprint.core.places import Rank
from trainprint.digests.value import DIGEST_BYTES
from trainprint.store.records import Run
from trainprint.store.store import Store, hashed_path

KEY_SCHEMA = pa.schema(
    [("kind", pa.string()), ("tensor", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64()))]
)
TRACE_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        *KEY_SCHEMA,
        ("digest", pa.binary(DIGEST_BYTES)),
        ("norm", pa.float64()),
        ("nonfinite", pa.int64()),
    ]
)
RNG_SCHEMA = pa.schema([("step", pa.int64()), ("generator", pa.string()), ("digest", pa.string())])
SETTINGS_SCHEMA = pa.schema([("step", pa.int64()), ("setting", pa.string()), ("value", pa.string())])
KEY_HASH_BYTES = 16


def key_hash(key: list[Any]) -> bytes:
    """Hash a row's kind, tensor, dtype and shape."""
    return hashlib.sha256(json.dumps(key).encode()).digest()[:KEY_HASH_BYTES]


def hashed_rows(steps: np.ndarray, key_hashes: np.ndarray, digests: np.ndarray) -> bytes:
    """Return the bytes whose SHA-256 is a rank's fingerprint."""
    return np.hstack([steps.astype("<i8").view(np.uint8).reshape(-1, 8), key_hashes, digests]).tobytes()


def trace_name(fingerprint: str, sized_rows_hash: bytes) -> str:
    """Name a trace's file. Equal digests with norms at other steps get another name."""
    return hashlib.sha256(fingerprint.encode() + sized_rows_hash).hexdigest()


def rng_line(step: int, generator: str, digest: str) -> bytes:
    return f"{step} {generator} {digest}\n".encode()


def setting_line(step: int, setting: str, value: str) -> bytes:
    return f"{json.dumps([step, setting, value])}\n".encode()


def run_fingerprint(ranks: list[Rank]) -> str | None:
    """Combine the ranks' fingerprints. A run that recorded nothing has none."""
    if not any(rank.tensors for rank in ranks):
        return None
    if len(ranks) == 1:
        return ranks[0].fingerprint
    return hashlib.sha256(" ".join(f"{rank.rank}:{rank.fingerprint}" for rank in ranks).encode()).hexdigest()


def read_steps(store: Store, trace: str) -> Iterator[tuple[int, pa.Table]]:
    """Yield each recorded step with its rows, in execution order."""
    with store.open_verified(hashed_path("traces", trace)) as file:
        source = pq.ParquetFile(file, pre_buffer=False)
        yield from split_by_step(
            source.read_row_group(group, use_threads=False) for group in range(source.num_row_groups)
        )


def split_by_step(tables: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
    """Regroup consecutive parts of a trace into one table for each step."""
    held_step = 0
    held: list[pa.Table] = []
    for table in tables:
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
class StoredTrace:
    """A run whose traces are in a store."""

    store: Store
    run: Run

    def steps(self, rank: int) -> Iterator[tuple[int, pa.Table]]:
        return read_steps(self.store, self.run.rank(rank).trace)

    def final_state(self, rank: int) -> pa.Table | None:
        name = self.run.rank(rank).final_state
        return self.store.read_table(hashed_path("traces", name)) if name else None

    def generator_states(self, rank: int) -> pa.Table:
        return self.store.read_table(hashed_path("rng", self.run.rank(rank).rng))

    def step_settings(self, rank: int) -> pa.Table:
        name = self.run.rank(rank).step_settings
        return self.store.read_table(hashed_path("step-settings", name)) if name else SETTINGS_SCHEMA.empty_table()

    def verify(self) -> None:
        self.store.verify_traces(self.run)
