"""Compares the ranks of one run with each other, which needs no baseline."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.digests.value import Digest, Location, locate
from trainprint.store.store import Store
from trainprint.store.traces import read_steps


def find_split(
    store: Store, ranks: list[dict[str, Any]], kinds: Collection[str], last_step: int
) -> dict[str, Any] | None:
    """Where replicas first part: the fields of a divergence, and the `suspects`, which are all without a majority."""
    hashes = [{step: _hash(rows) for step, rows in _steps(store, rank, kinds) if step <= last_step} for rank in ranks]
    common = sorted(set(hashes[0]).intersection(*hashes))
    step = next((step for step in common if len({of_rank[step] for of_rank in hashes}) > 1), None)
    if step is None:
        return None
    tables = [next(rows for at, rows in _steps(store, rank, kinds) if at == step).to_pylist() for rank in ranks]
    position = 0
    while len(set(keys := [_key(rows[position]) if position < len(rows) else None for rows in tables])) == 1:
        position += 1
    usual, votes = Counter(keys).most_common(1)[0]
    odd = [place for place, key in enumerate(keys) if key != usual]
    suspects = odd if 2 * votes > len(ranks) else range(len(ranks))
    other = keys[odd[0]]
    kind, tensor, _ = next(filter(None, (other, usual)))
    location = locate(usual[2], other[2]) if usual and other else Location()
    return {
        "step": step,
        "rank": ranks[odd[0]]["rank"],
        "kind": kind,
        "tensor": tensor,
        "index": location.index,
        "bit": location.bit,
        "host": ranks[odd[0]]["host"],
        "suspects": [ranks[place]["rank"] for place in suspects],
    }


def _steps(store: Store, rank: dict[str, Any], kinds: Collection[str]) -> Iterator[tuple[int, pa.Table]]:
    wanted = pa.array(list(kinds))
    for step, rows in read_steps(store, rank["trace"]):
        yield step, rows.filter(pc.is_in(rows["kind"], wanted))


def _hash(rows: pa.Table) -> bytes:
    return hashlib.sha256(b"".join(rows["digest"].to_pylist())).digest()


def _key(row: dict[str, Any]) -> tuple[str, str, Digest]:
    return row["kind"], row["tensor"], Digest(row["dtype"], tuple(row["shape"]), row["digest"])
