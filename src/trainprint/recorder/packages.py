"""Finds out which packages are installed in this Python, and in which versions."""

import functools
import os
import site
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trainprint.recorder.hashing import FirstHashes, combined, modified_at

SITE_FOLDERS = tuple(f"{os.path.abspath(path)}/" for path in [*site.getsitepackages(), site.getusersitepackages()])
STDLIB_FOLDER = f"{sysconfig.get_path('stdlib')}/"
_INSTALL_SECONDS = 60


@dataclass(frozen=True)
class _Installed:
    version: str
    record_hash: str
    installed_at: float


def describe_package(name: str, imported_files: Iterable[str], hashes: FirstHashes) -> str:
    """Return the package's version, with a hash of what pip installed and of imported files edited since."""
    installed = _installed_packages().get(name)
    if installed is None:
        return combined(map(hashes.of, imported_files))
    edited = [path for path in imported_files if modified_at(path) > installed.installed_at + _INSTALL_SECONDS]
    return f"{installed.version} ({combined([installed.record_hash, *map(hashes.of, edited)])})"


def installed_names() -> list[str]:
    """Return the top-level name of everything that can be imported from the folders of installed packages."""
    entries = [entry for folder in SITE_FOLDERS for entry in Path(folder).glob("*")]
    modules = [entry for entry in entries if entry.suffix in ("", ".py", ".so") and entry.name != "__pycache__"]
    return sorted({entry.name.partition(".")[0] for entry in modules})


@functools.cache
def _installed_packages() -> dict[str, _Installed]:
    """Read pip's RECORD files, by top-level import name. Scripts are left out, as they vary between environments.

    Stored hashes cover these raw lines, which importlib.metadata would parse away, at five times the cost.
    """
    packages = {}
    for record in (path for folder in SITE_FOLDERS for path in Path(folder).glob("*.dist-info/RECORD")):
        lines: dict[str, list[str]] = {}
        for line in record.read_text(errors="replace").splitlines():
            if ",sha256=" in line:
                lines.setdefault(line.partition("/")[0].partition(".")[0], []).append(line)
        version = record.parent.name.removesuffix(".dist-info").rpartition("-")[2]
        for top, own in lines.items():
            packages[top] = _Installed(version, combined(own), modified_at(str(record)))
    return packages
