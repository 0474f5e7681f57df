"""Calls a test's function in a process of its own, where it is recorded as any script is."""

import importlib.util
import pickle
import sys
from collections.abc import Callable
from pathlib import Path


def command_to_call(function: Callable[[], object], message_path: Path) -> list[str]:
    """Raise ValueError for a function that another process cannot import."""
    try:
        pickled = pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            "The training runs in another process, so it must be a function at the top level of a module, or a "
            f"functools.partial of one: {error}"
        ) from error
    module = sys.modules[getattr(function, "func", function).__module__]
    message_path.write_bytes(pickle.dumps((sys.path, module.__name__, module.__file__, pickled)))
    return [sys.executable, "-P", __file__, str(message_path)]


def _call(message_path: Path) -> None:
    sys.path[:], module_name, module_file, pickled = pickle.loads(message_path.read_bytes())
    # With pytest's --import-mode=importlib, a test module cannot be imported by its name.
    spec = importlib.util.spec_from_file_location(module_name, module_file)
    assert spec is not None and spec.loader is not None
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    pickle.loads(pickled)()


if __name__ == "__main__":
    _call(Path(sys.argv[1]))
