"""Takes control of the places where a script gets what no seed decides. Only the experiments of `audit` use this."""

import functools
import os
import random
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, Self

from trainprint.core.experiment import SITES_FILE, SiteKind
from trainprint.recorder.call_sites import is_plumbing, source_line
from trainprint.recorder.packages import SITE_FOLDERS, STDLIB_FOLDER
from trainprint.recorder.shared_paths import SharedPaths

_NOT_THE_USERS = (*SITE_FOLDERS, STDLIB_FOLDER, "/proc/", "/sys/", "/dev/fd/")
_LISTING_MODULES = ("os", "glob", "pathlib")


class Sites:
    """Each site gives the same in every run: a fixed seed, a sorted listing or zeros. A varied one gives another."""

    def __init__(self, job_folder: str, varied: Collection[str]) -> None:
        self._seen, self._varied = SharedPaths(job_folder, SITES_FILE), varied
        self._calls: Counter[str] = Counter()

    def control_python(self) -> None:
        seed = random.Random.seed

        @functools.wraps(seed)
        def seed_if_none(generator: random.Random, a: Any = None, version: int = 2) -> None:
            site = self._site("python", _caller(("random",))) if a is None else None
            seed(generator, self._seed(site) if site else a, version)

        random.Random.seed = seed_if_none  # type: ignore[method-assign,assignment]
        random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]
        listdir, scandir = os.listdir, os.scandir

        def list_in_order(path: Any = None) -> list[Any]:
            return self._ordered(path, listdir(path), os.fsencode)

        def scan_in_order(path: Any = None) -> _Entries:
            with scandir(path) as entries:
                return _Entries(self._ordered(path, list(entries), lambda entry: os.fsencode(entry.name)))

        os.listdir, os.scandir = list_in_order, scan_in_order  # type: ignore[assignment]
        os.supports_fd.update((list_in_order, scan_in_order))

    def control_numpy_generators(self) -> None:
        # Every NumPy generator that is given no seed takes its entropy from this function.
        module: Any = sys.modules["numpy.random"].bit_generator
        draw = module.randbits

        def entropy(bits: int) -> int:
            site = self._site("numpy", _caller(("numpy",)))
            return self._seed(site) if site else int(draw(bits))

        module.randbits = entropy

    def control_numpy_arrays(self) -> None:
        numpy: Any = sys.modules["numpy"]
        numpy.empty, numpy.empty_like = self._filling(numpy.empty), self._filling(numpy.empty_like)

    def control_torch(self) -> None:
        torch: Any = sys.modules["torch"]
        original, sites = torch.Generator, self

        class AnyGenerator(type(original)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, original)

        class Generator(original, metaclass=AnyGenerator):  # type: ignore[misc,valid-type]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                if (site := sites._site("torch_default", _caller())) and site in sites._varied:
                    self.manual_seed(sites._seed(site))

            def seed(self) -> int:
                return sites._seed_torch(self.manual_seed, super().seed)

        # Pickling finds a class by these names.
        Generator.__module__, Generator.__qualname__ = "torch", "Generator"
        torch.Generator = Generator
        torch.seed = torch.random.seed = functools.partial(self._seed_torch, torch.manual_seed, torch.seed)

    def _seed_torch(self, set_seed: Callable[[int], object], seed_from_system: Callable[[], int]) -> int:
        if (site := self._site("torch", _caller())) is None:
            return seed_from_system()
        set_seed(seed := self._seed(site))
        return seed

    def _filling(self, allocate: Any) -> Any:
        @functools.wraps(allocate)
        def allocate_and_fill(*args: Any, **kwargs: Any) -> Any:
            array, caller = allocate(*args, **kwargs), _caller()
            # Libraries fill what they allocate, and do so too often to follow.
            is_users = caller is not None and not caller.f_code.co_filename.startswith(SITE_FOLDERS)
            if is_users and isinstance(array, sys.modules["numpy"].ndarray) and array.dtype.kind in "biufc":
                array.fill(self._site("array", caller) in self._varied)
            return array

        return allocate_and_fill

    def _ordered(self, path: Any, entries: list[Any], key: Callable[[Any], bytes]) -> list[Any]:
        if len(entries) < 2 or isinstance(path, int):
            return entries
        is_users = not os.path.join(os.path.abspath(os.fsdecode(path or ".")), "").startswith(_NOT_THE_USERS)
        site = self._site("listing", _caller(_LISTING_MODULES)) if is_users else None
        return sorted(entries, key=key, reverse=site in self._varied) if site else entries

    def _site(self, kind: SiteKind, caller: FrameType | None) -> str | None:
        """Return None for what Python, torch and trainprint do for themselves, such as naming a temporary file."""
        if caller is None or is_plumbing(caller) or (line := source_line(caller)) is None:
            return None
        self._seen.add(site := f"{kind} {line}")
        return site

    def _seed(self, site: str) -> int:
        """Return another seed for each call, rank and data worker, as the system would."""
        self._calls[site] += 1
        worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()
        process = (os.environ.get("RANK"), worker_info and worker_info.id)
        return zlib.crc32(repr((site, site in self._varied, self._calls[site], process)).encode())


class _Entries:
    """Stands in for the iterator of `os.scandir`."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _caller(passing_packages: Collection[str] = ()) -> FrameType | None:
    """Return the frame that called into this module, or that called the packages which did."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_globals is globals() or str(frame.f_globals.get("__name__")).partition(".")[0] in passing_packages
    ):
        frame = frame.f_back
    return frame
