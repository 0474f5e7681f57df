"""Validates a user's --config-dir before Hydra reads it."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from trainprint.core.errors import UsageError
from trainprint.core.files import read_text
from trainprint.core.yaml_files import parse_yaml

_MAX_CHARACTERS = 1 << 20
_MAX_VALUES = 100_000


def check_config_dir(folder: Path) -> Path:
    """Validate `--config-dir` and return its absolute path."""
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
            read_config_file(path)
    return folder


def read_config_file(path: Path) -> dict[str, Any]:
    """Load one YAML file of settings, within limits: Hydra copies each alias, which can make a small file huge."""
    root = parse_yaml(path, read_text(path, _MAX_CHARACTERS), yaml.SafeLoader, _MAX_VALUES)
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold a mapping of settings")
    try:
        return dict(yaml.SafeLoader("").construct_document(root))
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} holds a value that cannot be read: {error}") from error
