"""Traces in the store: sealed from a recorder's spool, named by their hash, and read back a step at a time."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainprint.digests.value import DIGEST_BYTES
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
KEY_HASH_BYTES = 16


def key_hash(key: list[Any]) -> bytes:
    """Of a row's kind, tensor, dtype and shape."""
    return hashlib.sha256(json.dumps(key).encode()).digest()[:KEY_HASH_BYTES]


def hashed_rows(steps: np.ndarray, key_hashes: np.ndarray, digests: np.ndarray) -> bytes:
    """What a rank's fingerprint is the SHA-256 of."""
    return np.hstack([steps.astype("<i8").view(np.uint8).reshape(-1, 8), key_hashes, digests]).tobytes()


def trace_name(fingerprint: str, sized_rows_hash: bytes) -> str:
    """Equal digests with norms at other steps make another file."""
    return hashlib.sha256(fingerprint.encode() + sized_rows_hash).hexdigest()


def rng_line(step: int, generator: str, digest: str) -> bytes:
    return f"{step} {generator} {digest}\n".encode()


def run_fingerprint(ranks: list[dict[str, Any]]) -> str | None:
    if not any(rank["tensors"] for rank in ranks):
        return None
    if len(ranks) == 1:
        return str(ranks[0]["fingerprint"])
    return hashlib.sha256(" ".join(f"{rank['rank']}:{rank['fingerprint']}" for rank in ranks).encode()).hexdigest()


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
