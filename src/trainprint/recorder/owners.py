"""Tells the user's code and files from those of libraries, without knowing any library by name.

It goes by who loaded or opened a file, by who chose its path, and by where it lies.
"""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from pathlib import PurePath
from types import FrameType

from trainprint.recorder.packages import SITE_FOLDERS, STDLIB_FOLDER

OWN_FOLDER = f"{os.path.dirname(os.path.dirname(os.path.abspath(__file__)))}/"
_MAX_ITEMS, _MAX_DEPTH, _MAX_PATH_CHARACTERS = 64, 3, 1024
# The shell sets this to wherever the user happened to be before.
_PREVIOUS_FOLDER = "OLDPWD"

Line = tuple[str, int]
"""A file of code, and the number of a line in it."""


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    PYTHON = auto()
    TRAINPRINT = auto()


@dataclass(frozen=True)
class Caller:
    """The code that is responsible for an event. The standard library always acts for someone else."""

    owner: Owner
    is_importing: bool = False
    """It is importing a module by its name."""
    line: Line | None = None
    """The line of the user's code that called the library."""
    paths: frozenset[str] = frozenset()
    """The arguments of that call that could be paths, made absolute."""


class Owners:
    def __init__(self, users_folders: Iterable[str] = ()) -> None:
        script = sys.argv[0] if sys.argv else ""
        script_folders = [os.path.dirname(script), os.path.dirname(os.path.realpath(script))] if script else []
        python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._users_folders = {os.path.abspath(path) for path in [".", *script_folders, *python_path, *users_folders]}
        self._given_caches: set[str] = set()
        self._is_cache: dict[str, bool] = {}
        self._is_declared_cache: dict[str, bool] = {}
        self._loaded_by: dict[str, Owner] = {}
        self._owners: dict[str, Owner] = {}

    def note_load(self, path: str, caller: Caller) -> None:
        """Take note of who loads a file of code. Libraries load what they have built by its path, not by its name."""
        if caller.owner is not Owner.LIBRARY or path in caller.paths:
            self._loaded_by.setdefault(path, Owner.USER)
        elif not caller.is_importing:
            self._loaded_by.setdefault(path, Owner.LIBRARY)

    def of_module(self, name: str, path: str) -> Owner:
        if name == "__main__" and not path.startswith((OWN_FOLDER, STDLIB_FOLDER)):
            return Owner.USER
        if path not in self._owners:
            self._owners[path] = self._find_owner(name, os.path.abspath(path))
        return self._owners[path]

    def of_frame(self, frame: FrameType) -> Owner:
        """Code that has no file was made by `exec`, and acts for its caller, unless it is a notebook's or `-c`."""
        name, path = frame.f_globals.get("__name__"), frame.f_globals.get("__file__")
        if isinstance(name, str) and isinstance(path, str):
            return self.of_module(name, path)
        return Owner.USER if name == "__main__" else Owner.PYTHON

    def caller(self, frame: FrameType | None) -> Caller:
        """Walk outwards from a frame to the user's code, if that led to it."""
        is_importing = False
        library_entry = None
        while frame:
            owner = self.of_frame(frame)
            if owner is Owner.LIBRARY:
                library_entry = frame
            elif library_entry and owner is Owner.USER:
                line = (frame.f_code.co_filename, frame.f_lineno)
                return Caller(Owner.LIBRARY, is_importing, line, self._paths_given_to(library_entry))
            elif not library_entry and owner is not Owner.PYTHON:
                return Caller(owner, is_importing)
            elif not library_entry and frame.f_code.co_name == "_find_and_load":
                is_importing = True
            frame = frame.f_back
        return Caller(Owner.LIBRARY if library_entry else Owner.USER, is_importing)

    def is_in_declared_cache(self, path: str) -> bool:
        """Say whether a file lies in a cache by a public convention: the XDG folder, or one with a CACHEDIR.TAG.

        This holds whoever reads the file, since a library that runs from a checkout looks like the user's code.
        """
        folder = os.path.dirname(path)
        if folder not in self._is_declared_cache:
            if folder == path or folder in self._users_folders:
                return False
            caches = (os.environ.get("XDG_CACHE_HOME", "").rstrip("/"), os.path.expanduser("~/.cache"))
            is_declared = folder in caches or os.path.exists(os.path.join(folder, "CACHEDIR.TAG"))
            self._is_declared_cache[folder] = is_declared or self.is_in_declared_cache(folder)
        return self._is_declared_cache[folder]

    def is_in_cache_folder(self, path: str) -> bool:
        """Say whether a file lies where libraries keep what they download or build.

        That is a hidden folder, the temporary folder, a folder that a variable names, or one that was passed as an
        argument with `cache` in its name. The user's own folders may lie inside any of these.
        """
        folder = os.path.dirname(path)
        if folder not in self._is_cache:
            self._is_cache[folder] = self._is_cache_folder(PurePath(folder))
        return self._is_cache[folder] or self.is_in_declared_cache(path)

    def _is_cache_folder(self, innermost: PurePath) -> bool:
        values = [value for name, value in os.environ.items() if "/" in value and name != _PREVIOUS_FOLDER]
        named = {*self._given_caches, *map(os.path.abspath, values)}
        for folder in [innermost, *innermost.parents]:
            if str(folder) in self._users_folders:
                return False
            if folder.name.startswith(".") or str(folder) in ("/tmp", os.environ.get("TMPDIR")):
                return True
            if str(folder) in named:
                return not any(PurePath(own).is_relative_to(folder) for own in self._users_folders)
        return False

    def _find_owner(self, name: str, path: str) -> Owner:
        if path.startswith(OWN_FOLDER):
            return Owner.TRAINPRINT
        if path.startswith(SITE_FOLDERS):
            return Owner.USER if name.partition(".")[0] == _package_run_as_main() else Owner.LIBRARY
        if path.startswith(STDLIB_FOLDER):
            return Owner.PYTHON
        if self.is_in_declared_cache(path):
            return Owner.LIBRARY
        if path in self._loaded_by:
            return self._loaded_by[path]
        top = name.partition(".")[0]
        is_in_users_package = any(path.startswith(os.path.join(folder, top, "")) for folder in self._users_folders)
        return Owner.USER if is_in_users_package or not self.is_in_cache_folder(path) else Owner.LIBRARY

    def _paths_given_to(self, frame: FrameType) -> frozenset[str]:
        names, positional, keywords, values = inspect.getargvalues(frame)
        arguments = {name: values.get(name) for name in [*names, positional] if name}
        if keywords and isinstance(values.get(keywords), dict):
            arguments |= values[keywords]
        paths: set[str] = set()
        for name, value in arguments.items():
            found = map(os.path.abspath, _texts_in(value, _MAX_DEPTH))
            (self._given_caches if "cache" in name else paths).update(found)
        return frozenset(paths)


def _package_run_as_main() -> str | None:
    """Return the package that `python -m` runs. It is the user's even if it is installed."""
    package = getattr(sys.modules.get("__main__"), "__package__", None)
    return package.partition(".")[0] if package else None


def _texts_in(value: object, depth: int) -> Iterator[str]:
    """Yield the strings and paths in plain containers. Looking into any other object could run the user's code."""
    if issubclass(type(value), str | PurePath):
        if 0 < len(text := str(value)) <= _MAX_PATH_CHARACTERS and "\0" not in text:
            yield text
    elif depth and type(value) in (list, tuple, dict):
        assert isinstance(value, list | tuple | dict)
        for item in list(islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)):
            yield from _texts_in(item, depth - 1)
