"""Notes which environment variables the user's code reads. It keeps their names, and never a value."""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from trainprint.recorder.owners import Owner, Owners
from trainprint.recorder.shared_paths import VARIABLES_OF_WORKERS, SharedPaths, is_data_worker

WHOLE_ENVIRONMENT = "(a copy of all)"
_MAX_VARIABLES = 256
# A line that reads this share of the environment is copying it, and what is read from the copy is not seen.
_SHARE_OF_A_COPY = 0.9
# These pass a look-up on: `get`, `in`, `getenv`, ChainMap and string.Template.
_PASSING_MODULES = ("os", "collections", "collections.abc", "string")
# These look up the names that the user's configuration gives them.
_CONFIG_LIBRARIES = ("omegaconf", "click", "environs", "decouple", "jsonargparse")

_Environ: Any = type(os.environ)
_look_up = _Environ.__getitem__
_watching: list["ReadVariables"] = []


class ReadVariables:
    def __init__(self, owners: Owners, job_folder: str) -> None:
        self._owners = owners
        self._of_workers = SharedPaths(job_folder, VARIABLES_OF_WORKERS)
        self._by_line: dict[tuple[str, int], dict[str, bool]] = {}
        self._copying_lines: set[tuple[str, int]] = set()

    def start(self) -> None:
        _watching.append(self)
        _Environ.__getitem__ = _look_up_and_note

    def stop(self) -> None:
        if self in _watching:
            _watching.remove(self)
        if not _watching and _Environ.__getitem__ is _look_up_and_note:
            _Environ.__getitem__ = _look_up

    def note(self, name: str, is_set: bool, reader: FrameType) -> None:
        package = str(reader.f_globals.get("__name__")).partition(".")[0]
        if package not in _CONFIG_LIBRARIES and self._owners.of_frame(reader) is not Owner.USER:
            return
        line = (reader.f_code.co_filename, reader.f_lasti)
        read = self._by_line.setdefault(line, {})
        if name not in read:
            read[name] = is_set
            # A line that copies the environment must not list it name by name.
            if len(read) == 1 and is_data_worker():
                self._of_workers.add(name)
            if sum(read.values()) >= _SHARE_OF_A_COPY * len(os.environ):
                self._copying_lines.add(line)

    def found(self) -> dict[str, bool]:
        """Return whether each variable was set when it was first read."""
        found = {WHOLE_ENVIRONMENT: True} if self._copying_lines else {}
        for line, read in list(self._by_line.items()):
            if line not in self._copying_lines:
                found = read | found
        found = {name: _is_set(os.environ, name) for name in self._of_workers.read()} | found
        set_now = {name.upper() for name in os.environ}
        found = {name: name in set_now for name in self._pydantic_settings()} | found
        return dict(sorted(found.items())[:_MAX_VARIABLES])

    def _pydantic_settings(self) -> Iterator[str]:
        """pydantic-settings copies the whole environment, so take the names from the user's settings classes."""
        base = getattr(sys.modules.get("pydantic_settings"), "BaseSettings", None)
        classes = base.__subclasses__() if base else []
        while classes:
            settings = classes.pop()
            classes += settings.__subclasses__()
            path = getattr(sys.modules.get(settings.__module__), "__file__", None) or ""
            if self._owners.of_module(settings.__module__, path) is Owner.USER:
                for name, field in settings.model_fields.items():
                    alias, prefix = field.validation_alias, settings.model_config.get("env_prefix", "")
                    yield (alias if isinstance(alias, str) else prefix + name).upper()


def _look_up_and_note(environ: Any, key: Any) -> Any:
    """Stand in for `os.environ[key]`, which every other way to read a variable goes through."""
    # torch.compile traces this function too, and looking at the stack would split its graph.
    if not _is_being_compiled() and isinstance(key, str | bytes):
        reader = sys._getframe().f_back
        while reader and _passes_look_ups_on(reader):
            reader = reader.f_back
        if reader:
            for watcher in _watching:
                watcher.note(os.fsdecode(key), _is_set(environ, key), reader)
    return _look_up(environ, key)


def _is_set(environ: Any, key: str | bytes) -> bool:
    return environ.encodekey(key) in environ._data


def _is_being_compiled() -> bool:
    ask = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
    return ask is not None and ask()


def _passes_look_ups_on(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _PASSING_MODULES or frame.f_code.co_name == "expandvars"
