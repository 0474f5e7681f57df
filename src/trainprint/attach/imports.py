"""Waits for a script to import a module, since importing it earlier could change the script's behaviour."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(waiting: dict[str, Callable[[], None]]) -> None:
    for name in [name for name in waiting if name in sys.modules]:
        waiting.pop(name)()
    sys.meta_path.insert(0, _AfterImport(waiting))


class _AfterImport:
    """A finder that finds nothing itself, and calls back once a module has been imported."""

    def __init__(self, waiting: dict[str, Callable[[], None]]) -> None:
        self._waiting = waiting
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and (callback := self._waiting.pop(name, None)):
                callback()

        loader.exec_module = execute_then_call
        return spec
