"""Holds Ctrl-C and SIGTERM back while evidence is being stored."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM only after the block. A repeated Ctrl-C gets through, in case the block hangs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: set[int] = set()

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            received.remove(number)
            raise KeyboardInterrupt
        received.add(number)

    # A handler that was installed by C code reads as None, and could not be put back.
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    previous: dict[int, Any] = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)
