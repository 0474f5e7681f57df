"""Tells a recording of SIGTERM and Ctrl-C, and then lets the signal do what it would have done anyway."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

Listener = Callable[[signal.Signals, bool], None]
"""Takes the signal, and whether the process is about to die of it."""
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_listeners: list[Listener] = []


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A later handler of the user's may call this one as its predecessor. It would not have called SIG_DFL.
        is_fatal = self.previous is signal.SIG_DFL and signal.getsignal(number) is self
        try:
            for listener in list(_listeners):
                listener(signal.Signals(number), is_fatal)
        finally:
            if is_fatal:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        if callable(self.previous):
            self.previous(number, frame)


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    wrap_handlers()


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _unwrap_handlers()


def wrap_handlers() -> None:
    """Get in front of the present handlers. Call this now and then, since the user may install one at any time."""
    for number in _settable_signals():
        handler = signal.getsignal(number)
        # None stands for a handler that C code installed, which Python cannot call.
        if not isinstance(handler, _Handler) and handler is not None and handler is not signal.SIG_IGN:
            signal.signal(number, _Handler(handler))


def _unwrap_handlers() -> None:
    for number in _settable_signals():
        if isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.previous)


def _settable_signals() -> tuple[signal.Signals, ...]:
    return _SIGNALS if threading.current_thread() is threading.main_thread() else ()


def _after_fork() -> None:
    """A data worker that is terminated must not end its parent's run."""
    _listeners.clear()
    _unwrap_handlers()


os.register_at_fork(after_in_child=_after_fork)
