"""Watches the batches that DataLoaders give, since only they show where an epoch begins."""

import weakref
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset

from trainprint.core.facts import Facts, Loader
from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import UnreadableTensorError
from trainprint.recorder import torch_internals

_MAX_BATCHES = 4096
"""Of each epoch."""
_MAX_LEAVES = 1024
_MAX_DATA_SETS = 64
_MODULUS = 1 << 64


@dataclass
class _Epoch:
    data_set: int
    step: int
    backward_passes: int
    """How many there had been when it began."""
    workers: int
    may_revisit: bool
    """Equal batches may come at a distance: a stream may cycle, and a sampler may draw with replacement."""
    batches: list[int] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    samples: int = 0
    repeats: int = 0
    repeat_step: int | None = None
    contents: int = 0
    is_trained_on: bool = False
    is_readable: bool = True
    is_finished: bool = False


class LoaderWatch:
    def __init__(self, facts: Facts) -> None:
        self.backward_passes = 0
        self._facts = facts
        self._open: dict[int, tuple[weakref.ref[Any], _Epoch]] = {}
        """By the id of the iterator."""
        self._loaders: dict[int, tuple[Loader, list[int]]] = {}
        """By the id of the data set, each with the batches of its first epoch."""

    def see_batch(self, step: int, iterator: Any, batch: Any) -> None:
        data_set, sampler, drawn, workers = torch_internals.loader_state(iterator)
        if drawn == 1:
            self._begin_epoch(step, iterator, data_set, sampler, workers)
        if (epoch := self._epoch_of(step, iterator)) is None or not epoch.is_readable or drawn > _MAX_BATCHES:
            return
        if (checksums := _checksums(batch)) is None:
            epoch.is_readable = False
            return
        exact, contents, samples = checksums
        if exact in (epoch.batches[-1:] if epoch.may_revisit or samples == 1 else epoch.seen):
            epoch.repeats += 1
            epoch.repeat_step = epoch.repeat_step or step
        epoch.batches.append(exact)
        epoch.seen.add(exact)
        epoch.samples += samples
        epoch.contents = (epoch.contents + contents) % _MODULUS

    def see_end(self, step: int, iterator: Any) -> None:
        if epoch := self._epoch_of(step, iterator):
            epoch.is_finished = len(epoch.batches) < _MAX_BATCHES
            self._add(self._open.pop(id(iterator))[1])

    def close(self) -> None:
        for key in list(self._open):
            self._add(self._open.pop(key)[1])

    def _epoch_of(self, step: int, iterator: Any) -> _Epoch | None:
        if (found := self._open.get(id(iterator))) is None or found[0]() is not iterator:
            return None
        epoch = found[1]
        # A validation may run backward passes too, as for saliency maps, but it takes no step.
        epoch.is_trained_on |= self.backward_passes > epoch.backward_passes and step > epoch.step
        return epoch

    def _begin_epoch(self, step: int, iterator: Any, data_set: Any, sampler: Any, workers: int) -> None:
        for key, (reference, epoch) in list(self._open.items()):
            if reference() is None or reference() is iterator:
                del self._open[key]
                self._add(epoch)
                if len(epoch.batches) == 1 and epoch.data_set == id(data_set) and _has_more(data_set, sampler):
                    self._facts["renewal"] = "loader"
        epoch = _Epoch(id(data_set), step, self.backward_passes, workers, _may_revisit(data_set, sampler))
        self._open[id(iterator)] = (weakref.ref(iterator), epoch)

    def _add(self, epoch: _Epoch) -> None:
        if not (epoch.is_trained_on and epoch.is_readable and len(epoch.batches) > 1):
            return
        if epoch.data_set not in self._loaders:
            if len(self._loaders) == _MAX_DATA_SETS:
                return
            self._loaders[epoch.data_set] = (_new_loader(epoch), epoch.batches)
            self._facts.setdefault("loaders", []).append(self._loaders[epoch.data_set][0])
        loader, first = self._loaders[epoch.data_set]
        loader["epochs"] += 1
        loader["batches"] += len(epoch.batches)
        loader["repeats"] += epoch.repeats
        loader["repeat_step"] = loader["repeat_step"] or epoch.repeat_step
        if loader["epochs"] > 1 and loader["compared_samples"] is not None:
            loader["second_epoch_step"] = loader["second_epoch_step"] or epoch.step
            is_same = all(one == other for one, other in zip(first, epoch.batches, strict=False))
            loader["compared_samples"] = loader["compared_samples"] + epoch.samples if is_same else None


def _new_loader(epoch: _Epoch) -> Loader:
    return {
        "step": epoch.step,
        "epochs": 0,
        "batches": 0,
        "samples": epoch.samples,
        "repeats": 0,
        "repeat_step": None,
        "second_epoch_step": None,
        "compared_samples": 0,
        "contents": epoch.contents if epoch.is_finished else None,
        "workers": epoch.workers,
    }


def _may_revisit(data_set: Any, sampler: Any) -> bool:
    of_samples = getattr(sampler, "sampler", sampler)
    return isinstance(data_set, IterableDataset) or getattr(of_samples, "replacement", False) is True


def _has_more(data_set: Any, sampler: Any) -> bool:
    """The sampler is not asked for its length, since a user's own may draw random numbers to find it."""
    if isinstance(data_set, IterableDataset) or not isinstance(data_set, Sized):
        return False
    try:
        return type(sampler) is BatchSampler and len(data_set) > sampler.batch_size
    except (NotImplementedError, TypeError):
        # A data set that comes with a sampler of its own need not know its length.
        return False


def _checksums(batch: Any) -> tuple[int, int, int] | None:
    """Return a batch's checksum, one that ignores the order of its samples, and their number.

    Return None if the batch cannot be read in full, or only stands for the data, as a list of indices does.
    """
    tensors: list[torch.Tensor] = []
    others: list[Any] = []
    for count, leaf in enumerate(_leaves(batch)):
        if count == _MAX_LEAVES or not isinstance(leaf, torch.Tensor | str | int | float | None):
            return None
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        else:
            others.append(leaf)
    data = [each for each in tensors if not each.is_nested and each.dim() > (0 if each.is_floating_point() else 1)]
    if not data:
        return None
    queue = DigestQueue()
    try:
        queue.add_many(tensors)
    except UnreadableTensorError:
        return None
    digests = queue.drain()
    # A digest begins with the sum of the tensor's words, which is the same in any order.
    sums = np.frombuffer(digests, "<u8")[::4].tolist()
    if not any(sums):
        return None
    contents = sum(total * (2 * position + 1) for position, total in enumerate(sums))
    return hash((digests, *others)), contents, data[0].shape[0]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
