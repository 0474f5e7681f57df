"""Compares the ranks of one run with each other, which needs no baseline."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.comparison.alignment import merge_steps
from trainprint.comparison.first_difference import row_digest
from trainprint.comparison.trace import Trace
from trainprint.core.places import Divergence, ReplicaSplit
from trainprint.digests.value import Digest, Location, classify_flip, locate

_Key = tuple[str, str]


def find_split(
    trace: Trace, ranks: Sequence[int], kinds: Collection[str], names: Collection[str] | None = None
) -> ReplicaSplit | None:
    """Find the first tensor of these kinds, and if given of these names, that is not the same on all of `ranks`."""
    firsts = (_first_unequal_step(trace, ranks[0], other, kinds, names) for other in ranks[1:])
    step = min((step for step in firsts if step is not None), default=None)
    return None if step is None else _split_at(trace, ranks, step, kinds, names)


def find_split_of_weights(trace: Trace, ranks: Sequence[int], names: Collection[str]) -> ReplicaSplit | None:
    """Only weights must be the same, since an optimizer may reduce the gradients itself. Gradients show the cause."""
    if (split := find_split(trace, ranks, ["weight"], names)) is None:
        return None
    return _split_at(trace, ranks, split.divergence.step, ["gradient"], names) or split


def _first_unequal_step(
    trace: Trace, one: int, other: int, kinds: Collection[str], names: Collection[str] | None
) -> int | None:
    for step, left, right in merge_steps(_steps(trace, one, kinds, names), _steps(trace, other, kinds, names)):
        if not left["digest"].equals(right["digest"]) and _first_unequal([_digests(left), _digests(right)]):
            return step
    return None


def _split_at(
    trace: Trace, ranks: Sequence[int], step: int, kinds: Collection[str], names: Collection[str] | None
) -> ReplicaSplit | None:
    tables = {
        rank: next((rows for at, rows in _steps(trace, rank, kinds, names) if at == step), None) for rank in ranks
    }
    of_ranks = {rank: _digests(rows) for rank, rows in tables.items() if rows is not None}
    if not of_ranks or (key := _first_unequal(list(of_ranks.values()))) is None:
        return None
    held = {rank: digests[key] for rank, digests in of_ranks.items() if key in digests}
    usual, votes = Counter(held.values()).most_common(1)[0]
    odd = [rank for rank, digest in held.items() if digest != usual]
    location: Location = locate(usual, held[odd[0]])
    divergence = Divergence(step, odd[0], *key, location.index, location.bit, trace.run.rank(odd[0]).host)
    return ReplicaSplit(divergence, odd if 2 * votes > len(held) else list(held), flip=classify_flip(usual, location))


def _first_unequal(of_ranks: list[dict[_Key, Digest]]) -> _Key | None:
    """A tensor that only some ranks recorded in a step, as when one alone evaluates a model, is no difference."""
    keys = dict.fromkeys(key for digests in of_ranks for key in digests)
    return next((key for key in keys if len({digests[key] for digests in of_ranks if key in digests}) > 1), None)


def _steps(
    trace: Trace, rank: int, kinds: Collection[str], names: Collection[str] | None
) -> Iterator[tuple[int, pa.Table]]:
    wanted = {"kind": pa.array(list(kinds), pa.string())}
    if names is not None:
        wanted["tensor"] = pa.array(list(names), pa.string())
    for step, rows in trace.steps(rank):
        if step > trace.run.last_step:
            return
        for column, values in wanted.items():
            rows = rows.filter(pc.is_in(rows[column], values))
        yield step, rows


def _digests(rows: pa.Table) -> dict[_Key, Digest]:
    return {(row["kind"], row["tensor"]): row_digest(row) for row in rows.to_pylist()}
