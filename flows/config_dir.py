"""Looks over a user's --config-dir before Hydra reads it."""

from importlib.resources import files
from pathlib import Path

import yaml

from trainprint.core.errors import UsageError

_MAX_FILE_BYTES = 1 << 20
_MAX_NODES = 100_000
_MAX_DEPTH = 32


def check_config_dir(folder: Path) -> Path:
    """Its absolute path."""
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise UsageError(f"--config-dir {folder} is not a folder")
    built_in = Path(str(files("trainprint.conf"))).resolve()
    if folder.resolve() == built_in:
        return folder
    for group in (path for path in built_in.iterdir() if path.is_dir()):
        for path in (folder / group.name).glob("*.yaml"):
            if (group / path.name).exists():
                raise UsageError(f"{path} has the name of a built-in file, and Hydra would ignore it. Rename it.")
            _require_modest(path)
    return folder


def _require_modest(path: Path) -> None:
    """Aliases can make a small file huge once Hydra copies what they stand for."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB")
    try:
        content = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (yaml.YAMLError, UnicodeError, RecursionError, OSError) as error:
        raise UsageError(f"{path} is not YAML in UTF-8: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a mapping of settings")
    waiting: list[tuple[object, int]] = [(content, 0)]
    for _ in range(_MAX_NODES):
        if not waiting:
            return
        value, depth = waiting.pop()
        if depth > _MAX_DEPTH:
            raise UsageError(f"{path} is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, dict | list):
            waiting += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    raise UsageError(f"{path} holds more than {_MAX_NODES:,} values")
