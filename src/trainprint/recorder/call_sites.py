"""Finds the line of the user's code that led to an event."""

import functools
import os
from types import FrameType
from typing import Any

from trainprint.recorder.packages import STDLIB_FOLDER

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_MODELS = f"{_OURS}workloads{os.sep}"


def source_line(frame: FrameType | None) -> str | None:
    """Return the user's own line on the stack, or else the line of the library that called torch."""
    fallback = None
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(_OUR_MODELS):
            return f"{path}:{frame.f_lineno}"
        if not is_plumbing(frame):
            if "site-packages" not in path:
                return f"{path}:{frame.f_lineno}"
            fallback = fallback or f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback


def running_module(frame: FrameType | None) -> Any:
    """Return the innermost `nn.Module` that is being called, or None."""
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame and frame.f_locals.get("self")


def is_plumbing(frame: FrameType) -> bool:
    """Say whether the frame belongs to Python, torch or trainprint, which always act for someone else."""
    return _is_plumbing(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


@functools.lru_cache(4096)
def _is_plumbing(path: str, module: str) -> bool:
    is_python = path.startswith("<frozen") or (path.startswith(STDLIB_FOLDER) and "site-packages" not in path)
    return is_python or path.startswith(_OURS) or module.partition(".")[0] == "torch"
