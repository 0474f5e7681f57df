"""Reports the files that this process opens, through Python's audit hook. Most of what C code opens is not seen."""

import os
import sys
import threading
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlsplit


class Access(Enum):
    READ = auto()
    UPDATE = auto()
    """The file is opened to be read, and may be changed in place."""
    WRITE = auto()
    LOAD = auto()
    """It is an extension module."""


Listener = Callable[[str, Access, FrameType | None], None]
"""Takes the absolute path, before the file is opened, and the frame that opens it."""

_EVENTS = frozenset(("open", "os.rename", "import", "sqlite3.connect"))
_listeners: list[Listener] = []
_is_hooked = False
_thread = threading.local()


def listen(listener: Listener) -> None:
    global _is_hooked
    _listeners.append(listener)
    # An audit hook cannot be removed, so all recordings share one, which does nothing between them.
    if not _is_hooked:
        _is_hooked = True
        sys.addaudithook(_hook)


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _listeners or event not in _EVENTS or getattr(_thread, "is_in_hook", False):
        return
    _thread.is_in_hook = True
    try:
        path, access = _path_and_access(event, arguments)
        if isinstance(path, str | bytes | os.PathLike):
            for listener in list(_listeners):
                listener(os.path.abspath(os.fsdecode(path)), access, sys._getframe().f_back)
    except (OSError, ValueError):
        # The path is unusable or the working folder is gone. The user's own call reports that, if it matters.
        pass
    finally:
        _thread.is_in_hook = False


def _path_and_access(event: str, arguments: tuple[Any, ...]) -> tuple[object, Access]:
    if event == "os.rename":
        return arguments[1], Access.WRITE
    if event == "import":
        return arguments[1], Access.LOAD
    if event == "sqlite3.connect":
        database = arguments[0]
        is_uri = isinstance(database, str) and database.startswith("file:")
        return unquote(urlsplit(database).path) if is_uri else database, Access.UPDATE
    path, _, flags = arguments
    if flags & os.O_ACCMODE == os.O_RDONLY:
        return path, Access.READ
    is_update = flags & os.O_ACCMODE == os.O_RDWR and not flags & (os.O_CREAT | os.O_TRUNC)
    return path, Access.UPDATE if is_update else Access.WRITE
