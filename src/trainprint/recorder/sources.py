"""Hashes the code and data that a user's training reads, so that an edit is reported as drift, not corruption."""

import functools
import hashlib
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_WHOLE_FILE_BYTES = 1 << 28
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 20
_INSTALL_SECONDS = 60
# torch has a field of its own.
_NOT_THE_USERS = ("torch", "trainprint", "sitecustomize")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/", "/run/")
_CACHE_NAMES = ("/torchinductor_", "/.triton/", "/matplotlib/fontlist-")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class _Installed:
    version: str
    record_hash: str
    installed_at: float


class Sources:
    def __init__(self, *, ignored_folder: str | None = None) -> None:
        self._began = time.time()
        self._opened: set[str] = set()
        # Kept between calls: by the time that the process ends, __main__ has lost its __file__.
        self._code: set[str] = set()
        self._hashes: dict[str, str | None] = {}
        own = [os.path.dirname(os.path.dirname(__file__)), *([ignored_folder] if ignored_folder else [])]
        self._not_data = (*_SYSTEM_FOLDERS, *_site_folders(), _stdlib_folder(), *(f"{path}/" for path in own))

    def watch_opened_files(self) -> None:
        """Note each file that Python opens for reading from now on. Files that C code opens are not seen."""

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and not isinstance(arguments[0], int) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
                self._opened.add(os.path.abspath(os.fsdecode(arguments[0])))

        sys.addaudithook(hook)

    def add_data(self, paths: Iterable[str]) -> None:
        self._opened.update(map(os.path.abspath, paths))

    def describe(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        packages: dict[str, list[str]] = {}
        for name, module in list(sys.modules.items()):
            # Read __dict__ directly, since asking a lazy module for an attribute makes it import everything.
            path = _attributes(module).get("__file__")
            if not isinstance(path, str):
                continue
            self._code.add(path := os.path.abspath(path))
            if (top := name.partition(".")[0]) in _NOT_THE_USERS:
                continue
            if path.startswith(_site_folders()):
                packages.setdefault(top, []).append(path)
            elif not path.startswith(_stdlib_folder()) and name != "__mp_main__" and (content := self._hash(path)):
                fields["script" if name == "__main__" else f"module:{name}"] = content
        for top, paths in packages.items():
            fields[f"package:{top}"] = self._package(top, paths)
        if self._opened:
            opened = [path for path in list(self._opened) if path not in self._code and self._is_data(path)]
            fields["data"] = _combined(filter(None, map(self._hash, opened)))
        return dict(sorted(fields.items()))

    def _is_data(self, path: str) -> bool:
        is_metadata = ".egg-info/" in path or ".dist-info/" in path or path.endswith(".pyc")
        is_system = path.startswith(self._not_data) and not path.startswith("/dev/shm/")
        # A file modified during the run is output. The extra second allows for a file server's clock.
        is_output = self._began <= _modified(path) <= time.time() + 1
        return not (is_metadata or is_system or is_output or _is_tool_cache(path))

    def _package(self, top: str, paths: list[str]) -> str:
        """Return the package's version, with a hash of what pip installed and of imported files edited since."""
        installed = _installed_packages().get(top)
        if installed is None:
            return _combined(filter(None, map(self._hash, paths)))
        edited = [path for path in paths if _modified(path) > installed.installed_at + _INSTALL_SECONDS]
        return f"{installed.version} ({_combined([installed.record_hash, *filter(None, map(self._hash, edited))])})"

    def _hash(self, path: str) -> str | None:
        """Hash a file as it was when first seen, since people edit code while it trains. None if it is unreadable."""
        if path not in self._hashes:
            try:
                self._hashes[path] = hash_file(path) if os.path.isfile(path) else None
            except OSError:
                self._hashes[path] = None
        return self._hashes[path]


def hash_file(path: str | Path) -> str:
    """Hash a file. Above 256 MiB, hash only its size and 64 evenly spaced blocks of 1 MiB."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _WHOLE_FILE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        hasher = hashlib.sha256(b"%d" % size)
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()[:16]


def hash_paths(paths: Iterable[Path]) -> str:
    """Hash the content of files, and of every file in folders."""
    files = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if not file.is_dir()]
    return _combined(map(hash_file, files))


def _is_tool_cache(path: str) -> bool:
    """Recognise compiler and font caches. Only a warm one is read, so hashing it would vary between runs."""
    moved = (os.environ.get(name) for name in _CACHE_VARIABLES)
    folders = tuple(f"{os.path.abspath(folder)}/" for folder in moved if folder)
    return path.startswith(folders) or any(part in path for part in _CACHE_NAMES)


def _combined(hashes: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(sorted(hashes)).encode()).hexdigest()[:16]


def _attributes(module: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return attributes


def _modified(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0


@functools.cache
def _site_folders() -> tuple[str, ...]:
    return tuple(f"{os.path.abspath(path)}/" for path in [*site.getsitepackages(), site.getusersitepackages()])


@functools.cache
def _stdlib_folder() -> str:
    return f"{sysconfig.get_path('stdlib')}/"


@functools.cache
def _installed_packages() -> dict[str, _Installed]:
    """Read pip's RECORD files, by top-level import name. Scripts are left out, as they vary between environments.

    Stored hashes cover these raw lines, which importlib.metadata would parse away, at five times the cost.
    """
    packages = {}
    for record in (path for folder in _site_folders() for path in Path(folder).glob("*.dist-info/RECORD")):
        lines: dict[str, list[str]] = {}
        for line in record.read_text(errors="replace").splitlines():
            if ",sha256=" in line:
                lines.setdefault(line.partition("/")[0].partition(".")[0], []).append(line)
        version = record.parent.name.removesuffix(".dist-info").rpartition("-")[2]
        for top, own in lines.items():
            packages[top] = _Installed(version, _combined(own), _modified(str(record)))
    return packages
