"""Checks that torch's deterministic settings hold while a training takes its steps."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep


class FlagWatch:
    def __init__(self) -> None:
        self.relaxed: set[str] = set()
        """The settings that were relaxed during a step that ended. What follows the last step does not count."""
        self._in_this_step: set[str] = set()

    def look(self) -> None:
        if not torch.are_deterministic_algorithms_enabled():
            self._in_this_step.add("use_deterministic_algorithms(False)")
        elif torch.is_deterministic_algorithms_warn_only_enabled():
            self._in_this_step.add("use_deterministic_algorithms(warn_only=True)")
        if torch.backends.cudnn.benchmark:
            self._in_this_step.add("cudnn.benchmark = True")

    def end_step(self) -> None:
        self.look()
        self.relaxed |= self._in_this_step
        self._in_this_step.clear()

    def watching(self, setter: Callable[..., Any], has_started: Callable[[], bool]) -> Callable[..., Any]:
        """Wrap one of torch's setters, since code often turns the algorithms off around a single operator."""

        @functools.wraps(setter)
        def set_and_look(*args: Any, **kwargs: Any) -> None:
            setter(*args, **kwargs)
            if has_started() and not sys._getframe(1).f_code.co_filename.startswith(_TORCH):
                self.look()

        return set_and_look
