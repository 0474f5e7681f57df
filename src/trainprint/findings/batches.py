"""Finds batches that come again: within an epoch, in every epoch, or on several ranks."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trainprint.core.facts import Loader
from trainprint.core.findings import Finding
from trainprint.findings.evidence import RankEvidence
from trainprint.store.records import Run

# Two data workers that copy each other repeat at least one batch in three. Chance repeats far fewer.
_MIN_SHARE_OF_REPEATS = 1 / 3
# Fewer samples or steps than these may be shuffled into the same order by chance.
_MIN_REPEATED_SAMPLES, _MIN_REPEATED_STEPS = 8, 3
_RENEWAL_ADVICE = {
    "seed": "A generator is seeded again at each step. Seed it once, before the loop.",
    "loader": "The DataLoader starts over at each step, as with next(iter(loader)). Keep one iterator.",
    "slice": "Each step takes the same slice of the data. Move the index on.",
}
_WORKER_ADVICE = (
    "Each data worker has a copy of the data set, with its generators. Seed them by get_worker_info().seed, and give "
    "each worker its own part of an IterableDataset."
)
_SHUFFLE_ADVICE = "Shuffle the samples anew for each epoch. A DistributedSampler needs set_epoch(epoch) for that."


def batch_findings(run: Run, ranks: Sequence[RankEvidence]) -> Iterator[Finding]:
    # Batches that repeat within an epoch usually repeat across epochs too, for the same reason.
    for find in (_repeated_batch, _repeated_epoch):
        if finding := next(filter(None, (find(run, rank) for rank in ranks)), None):
            yield finding
            break
    for group in _data_parallel_groups(ranks):
        if finding := _same_on_ranks(run, group):
            yield finding
            break


def _repeated_batch(run: Run, rank: RankEvidence) -> Finding | None:
    steps, batches = rank.tally.batches()
    is_constant = len(batches) > 1 and bool((batches == batches[0]).all())
    all_steps = f"{_all(len(steps))}{' recorded' if run.workload.every > 1 else ''} steps had the same batch."
    for loader in rank.facts.get("loaders", ()):
        if loader["repeat_step"] is not None and loader["repeats"] >= _MIN_SHARE_OF_REPEATS * loader["batches"]:
            some = f"{loader['repeats']:,} of a DataLoader's {loader['batches']:,} batches repeated one of their epoch."
            advice = "Look for a data set that ignores its index, or that seeds a generator for each sample."
            advice = _WORKER_ADVICE if loader["workers"] > 1 else advice
            reason = all_steps if is_constant else some
            return Finding("repeated_batch", loader["repeat_step"], rank.tally.inputs(), reason, advice)
    # Without a sign that a new batch was wanted, this is full-batch training.
    if is_constant and (renewal := rank.facts.get("renewal")):
        return Finding("repeated_batch", int(steps[1]), rank.tally.inputs(), all_steps, _RENEWAL_ADVICE[renewal])
    return None


def _repeated_epoch(run: Run, rank: RankEvidence) -> Finding | None:
    loaders = rank.facts.get("loaders", [])
    for loader in loaders:
        if loader["second_epoch_step"] and (loader["compared_samples"] or 0) >= _MIN_REPEATED_SAMPLES:
            reason = f"{_all(loader['epochs'])} epochs had the same batches in the same order."
            return Finding("repeated_epoch", loader["second_epoch_step"], rank.tally.inputs(), reason, _SHUFFLE_ADVICE)
    steps, batches = rank.tally.batches()
    if run.workload.every > 1 or not len(batches) or not (batches[1:] == batches[0]).any():
        return None
    period = _shortest_period(batches.data)
    # Optimizers that take turns on all the data each have a batch of their own.
    is_varied = len(np.unique(batches[:period])) > max(1, rank.facts.get("optimizers", 1))
    if not is_varied or len(batches) - period < max(period, _MIN_REPEATED_STEPS):
        return None
    reason = f"The same batches came in the same order every {period:,} steps."
    return Finding("repeated_epoch", int(steps[period]), rank.tally.inputs(), reason, _SHUFFLE_ADVICE)


def _shortest_period(values: memoryview) -> int:
    """Use the prefix function of Knuth, Morris and Pratt, which takes linear time."""
    borders, length = array("i", [0]), 0
    for value in values[1:]:
        while length and value != values[length]:
            length = borders[length - 1]
        length += value == values[length]
        borders.append(length)
    return len(values) - length


def _data_parallel_groups(ranks: Sequence[RankEvidence]) -> list[list[RankEvidence]]:
    """Ranks with the same weights are replicas. Those of tensor or pipeline parallelism each have their own."""
    groups: dict[object, list[RankEvidence]] = defaultdict(list)
    for rank in ranks:
        if key := tuple(rank.facts.get("sharded_over", ())) or rank.tally.last_weights():
            groups[key].append(rank)
    return [group for group in groups.values() if len(group) > 1]


def _same_on_ranks(run: Run, group: list[RankEvidence]) -> Finding | None:
    by_batches: dict[bytes, list[RankEvidence]] = defaultdict(list)
    by_contents: dict[tuple[tuple[int, int | None], ...], list[RankEvidence]] = defaultdict(list)
    for rank in group:
        if len(batches := rank.tally.batches()[1]):
            by_batches[batches.tobytes()].append(rank)
        if (loaders := rank.facts.get("loaders")) and all(map(_is_whole, loaders)):
            by_contents[tuple((loader["samples"], loader["contents"]) for loader in loaders)].append(rank)
    for alike, how in (
        *((each, "had the same batch at every step") for each in by_batches.values()),
        *((each, "each went through the same samples in an epoch") for each in by_contents.values()),
    ):
        if len(alike) > 1:
            who = f"{_all(len(alike))} ranks" if len(alike) == len(run.ranks) else _named_ranks(alike)
            advice = "Give each rank its own samples, with a DistributedSampler or a seed that depends on the rank."
            return Finding("same_batch_on_ranks", run.first_step, alike[0].tally.inputs(), f"{who} {how}.", advice)
    return None


def _all(count: int) -> str:
    return "Both" if count == 2 else f"All {count:,}"


def _is_whole(loader: Loader) -> bool:
    return loader["contents"] is not None


def _named_ranks(ranks: list[RankEvidence]) -> str:
    return f"Ranks {ranks[0].rank} and {ranks[1].rank}" + (f", and {len(ranks) - 2:,} more," if len(ranks) > 2 else "")
