"""Reads many records, where one unreadable file must not hide the others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.store.parquet import NewerFormatError

if TYPE_CHECKING:
    from trainprint.store.store import Store

T = TypeVar("T")
K = TypeVar("K")
_THREADS, _BATCH = 4, 50


def readable(read: Callable[[K], T], keys: Iterable[K], problems: list[StoreError]) -> Iterator[T]:
    """Yield what `read` gives for each key. A damaged file adds to `problems`, and an unreachable store raises."""
    for key in keys:
        try:
            yield read(key)
        except (DamagedFileError, NewerFormatError) as error:
            problems.append(error)


def listed(store: "Store", folder: str, problems: list[StoreError]) -> list[str]:
    """Return the ids in a folder. One that cannot be read adds to `problems`."""
    try:
        return store.ids(folder)
    except StoreError as error:
        problems.append(error)
        return []


def readable_in_threads(read: Callable[[K], T], keys: Sequence[K], problems: list[StoreError]) -> Iterator[T]:
    """Do as `readable` does, in several threads. Waiting for a network and decoding Parquet release the GIL."""
    batches = (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH))
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for records in pool.map(lambda batch: list(readable(read, batch, problems)), batches):
            yield from records
    finally:
        pool.shutdown(cancel_futures=True)
