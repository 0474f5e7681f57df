"""Collects the digests of one step. This is the recorder's hot path."""

from collections.abc import Sequence
from typing import Any

import torch

from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import UnreadableTensorError, describe
from trainprint.digests.value import DIGEST_BYTES
from trainprint.recorder.stats import TensorStats, read_stats, tensor_stats


class Keys:
    """Numbers each (kind, name, dtype, shape), so that a row is one integer and a digest."""

    def __init__(self) -> None:
        self._by_attributes: dict[tuple[Any, ...], int] = {}
        self._by_description: dict[tuple[Any, ...], int] = {}
        self._unwritten: list[tuple[Any, ...]] = []
        self.unreadable: set[str] = set()

    def number(self, kind: str, name: str, tensor: torch.Tensor) -> int:
        try:
            attributes = (kind, name, tensor.dtype, tensor.shape, tensor.layout)
            known = self._by_attributes.get(attributes)
        except (RuntimeError, TypeError):
            # A nested tensor has no plain shape.
            return self._described(kind, name, tensor)
        if known is None:
            known = self._by_attributes[attributes] = self._described(kind, name, tensor)
        return known

    def take_unwritten(self) -> list[tuple[Any, ...]]:
        unwritten, self._unwritten = self._unwritten, []
        return unwritten

    def _described(self, kind: str, name: str, tensor: torch.Tensor) -> int:
        key = (kind, name, *describe(tensor))
        if key not in self._by_description:
            self._by_description[key] = len(self._by_description)
            self._unwritten.append(key)
        return self._by_description[key]


class Block:
    """Rows of one step that are not yet written."""

    def __init__(self, step: int, keys: Keys, *, kinds: frozenset[str], with_stats: bool) -> None:
        self.step = step
        self.kinds = kinds
        self.with_stats = with_stats
        self.ids: list[int] = []
        self._keys = keys
        self._queue = DigestQueue()
        self._stats: dict[int, TensorStats] = {}

    def add(self, kind: str, name: str, tensor: torch.Tensor) -> None:
        if kind not in self.kinds:
            return
        try:
            self._queue.add(tensor)
        except UnreadableTensorError:
            self._keys.unreadable.add(name)
            return
        self.ids.append(self._keys.number(kind, name, tensor))
        if self.with_stats:
            self._add_stats([tensor])

    def add_many(self, kind: str, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        if kind not in self.kinds or not named:
            return
        tensors = [tensor for _, tensor in named]
        try:
            self._queue.add_many(tensors)
        except UnreadableTensorError:
            for name, tensor in named:
                self.add(kind, name, tensor)
            return
        number = self._keys.number
        self.ids += [number(kind, name, tensor) for name, tensor in named]
        if self.with_stats:
            self._add_stats(tensors)

    def drain(self, moved: tuple[int, int, int] | None = None) -> dict[str, Any]:
        """Return the rows, and empty the block. `moved=(start, end, to)` moves those rows up to row `to`."""
        ids, digests = self.ids, self._queue.drain()
        sizes = dict(zip(self._stats, read_stats(list(self._stats.values())), strict=True)) if self._stats else {}
        self.ids, self._stats = [], {}
        if moved:
            start, end, to = moved
            spans = [(0, to), (start, end), (to, start), (end, len(ids))]
            digests = b"".join(digests[first * DIGEST_BYTES : last * DIGEST_BYTES] for first, last in spans)
            if sizes:
                order = [row for first, last in spans for row in range(first, last)]
                sizes = {new: sizes[old] for new, old in enumerate(order) if old in sizes}
            ids = [key for first, last in spans for key in ids[first:last]]
        line: dict[str, Any] = {"ids": ids, "digests": digests.hex()}
        if sizes:
            line["sizes"] = [[row, *size] for row, size in sizes.items()]
        return line

    def _add_stats(self, newest: list[torch.Tensor]) -> None:
        rows = enumerate(tensor_stats(newest), len(self.ids) - len(newest))
        self._stats |= {row: size for row, size in rows if size is not None}
