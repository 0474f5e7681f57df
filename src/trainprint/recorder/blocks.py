"""Collects the digests of one step. This is the recorder's hot path."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trainprint.digests.layouts import (
    ReusableLayout,
    has_storage,
    in_function_mode,
    likeness_test,
    plain_address,
    reusable_layout,
)
from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import UnreadableTensorError, describe
from trainprint.digests.value import DIGEST_BYTES
from trainprint.recorder.stats import StatsQueue

Line = dict[str, Any]
# One name may stand for several tensors, as with a shared ReLU, and one kind for several lists, as in a GAN.
_REMEMBERED = 4


class _SeenTensor(NamedTuple):
    is_alike: Callable[[torch.Tensor], bool]
    number: int
    size: int
    accelerator: torch.device | None


class _SeenList(NamedTuple):
    names: tuple[str, ...]
    layout: ReusableLayout
    numbers: list[int]


class Keys:
    """Numbers each (kind, name, dtype, shape), so that a row is one integer and a digest.

    It also remembers the last tensors of each name, since most steps show the same ones again.
    """

    def __init__(self) -> None:
        self._by_description: dict[tuple[Any, ...], int] = {}
        self._unwritten: list[tuple[Any, ...]] = []
        self.unreadable: set[str] = set()
        self.tensors: dict[tuple[str, str], deque[_SeenTensor]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self.lists: dict[str, deque[_SeenList]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def number(self, kind: str, name: str, tensor: torch.Tensor) -> int:
        key = (kind, name, *describe(tensor))
        if (number := self._by_description.get(key)) is None:
            number = self._by_description[key] = len(self._by_description)
            self._unwritten.append(key)
        return number

    def take_unwritten(self) -> list[tuple[Any, ...]]:
        unwritten, self._unwritten = self._unwritten, []
        return unwritten


class Block:
    """Rows of one step that are not yet written."""

    def __init__(self, step: int, keys: Keys, *, kinds: frozenset[str], with_stats: bool) -> None:
        self.step = step
        self.kinds = kinds
        self.with_stats = with_stats
        self.ids: list[int] = []
        self._keys = keys
        self._queue = DigestQueue()
        self._stats = StatsQueue() if with_stats else None

    def add(self, kind: str, name: str, tensor: torch.Tensor) -> None:
        if kind not in self.kinds:
            return
        for is_alike, number, size, accelerator in () if in_function_mode() else self._keys.tensors[kind, name]:
            if is_alike(tensor) and has_storage(address := tensor.data_ptr(), tensor.storage_offset()):
                self._queue.add_plain(tensor, address, size, accelerator)
                self.ids.append(number)
                break
        else:
            if not self._add_unseen(kind, name, tensor):
                return
        if self._stats:
            self._stats.add_many((tensor,))

    def add_many(self, kind: str, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        if kind not in self.kinds or not named:
            return
        names, tensors = zip(*named, strict=True)
        lists = self._keys.lists[kind]
        seen = next((each for each in lists if each.names == names and each.layout.take_on(tensors)), None)
        layout = seen.layout if seen else reusable_layout(tensors)
        try:
            self._queue.add_many(tensors, layout)
        except UnreadableTensorError:
            for name, tensor in named:
                self.add(kind, name, tensor)
            return
        numbers = seen.numbers if seen else [self._keys.number(kind, name, tensor) for name, tensor in named]
        if layout and not seen:
            lists.appendleft(_SeenList(names, layout, numbers))
        self.ids += numbers
        if self._stats:
            self._stats.add_many(tensors, layout)

    def take(self, moved: tuple[int, int, int] | None = None) -> Callable[[], Line]:
        """Empty the block without waiting for a device. `moved=(start, end, to)` moves those rows up to row `to`."""
        ids, self.ids = self.ids, []
        read_digests, read_stats = self._queue.take(), self._stats.take() if self._stats else list
        return lambda: _line(ids, read_digests(), read_stats(), moved)

    def drain(self) -> Line:
        return self.take()()

    def _add_unseen(self, kind: str, name: str, tensor: torch.Tensor) -> bool:
        try:
            self._queue.add(tensor)
        except UnreadableTensorError:
            self._keys.unreadable.add(name)
            return False
        self.ids.append(number := self._keys.number(kind, name, tensor))
        if plain_address(tensor):
            seen = _SeenTensor(likeness_test(tensor), number, tensor.nbytes, None if tensor.is_cpu else tensor.device)
            self._keys.tensors[kind, name].appendleft(seen)
        return True


def _line(ids: list[int], digests: bytes, stats: list[Any], moved: tuple[int, int, int] | None) -> Line:
    if moved and moved[0] < moved[1]:
        start, end, to = moved
        ids, stats = (rows[:to] + rows[start:end] + rows[to:start] + rows[end:] for rows in (ids, stats))
        start, end, to = (row * DIGEST_BYTES for row in moved)
        digests = digests[:to] + digests[start:end] + digests[to:start] + digests[end:]
    line: Line = {"ids": ids, "digests": digests.hex()}
    if sizes := [[row, *each] for row, each in enumerate(stats) if each is not None]:
        line["sizes"] = sizes
    return line
