"""Compares the ranks of one run with each other, which needs no baseline."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.comparison.first_difference import classify_flip, row_digest
from trainprint.comparison.trace import Trace
from trainprint.core.places import Divergence, ReplicaSplit
from trainprint.digests.value import Location, locate


def find_split(trace: Trace, ranks: Sequence[int], kinds: Collection[str]) -> ReplicaSplit | None:
    """Find the first tensor of the given kinds that is not the same on all of `ranks`."""
    hashes = [{step: _hash(rows) for step, rows in _steps(trace, rank, kinds)} for rank in ranks]
    common = sorted(set(hashes[0]).intersection(*hashes))
    step = next((step for step in common if len({of_rank[step] for of_rank in hashes}) > 1), None)
    if step is None:
        return None
    tables = [next(rows for at, rows in _steps(trace, rank, kinds) if at == step).to_pylist() for rank in ranks]
    rows = ([(row["kind"], row["tensor"], row_digest(row)) for row in table] for table in tables)
    keys = next(keys for keys in zip_longest(*rows) if len(set(keys)) > 1)
    usual, votes = Counter(keys).most_common(1)[0]
    odd = {rank: key for rank, key in zip(ranks, keys, strict=True) if key != usual}
    rank, unusual = next(iter(odd.items()))
    kind, tensor, digest = unusual or usual
    location = locate(usual[2], unusual[2]) if usual and unusual else Location()
    divergence = Divergence(step, rank, kind, tensor, location.index, location.bit, trace.run.rank(rank).host)
    return ReplicaSplit(
        divergence, suspects=list(odd if 2 * votes > len(ranks) else ranks), flip=classify_flip(digest, location)
    )


def _steps(trace: Trace, rank: int, kinds: Collection[str]) -> Iterator[tuple[int, pa.Table]]:
    wanted = pa.array(list(kinds))
    for step, rows in trace.steps(rank):
        if step <= trace.run.last_step:
            yield step, rows.filter(pc.is_in(rows["kind"], wanted))


def _hash(rows: pa.Table) -> bytes:
    return hashlib.sha256(b"".join(rows["digest"].to_pylist())).digest()
