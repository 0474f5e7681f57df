"""Describes the code, data and settings that a user's training reads, so that a change is never called corruption."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from trainprint.core.context import Context
from trainprint.core.platform import INSTALLED, UNLIKE_FIRST_RELEASE
from trainprint.recorder.hashing import FirstHashes
from trainprint.recorder.owners import Owner, Owners
from trainprint.recorder.packages import SITE_FOLDERS, STDLIB_FOLDER, describe_package, installed_names
from trainprint.recorder.read_files import ReadFiles
from trainprint.recorder.variables import ReadVariables

# torch has a field of its own.
_NOT_THE_USERS = ("torch", "trainprint", "sitecustomize")


class Sources:
    """Sees what is read between `start` and `stop`, and every module that is imported."""

    def __init__(
        self, job_folder: str, *, first_run_started: float | None = None, users_folders: Iterable[str] = ()
    ) -> None:
        self._owners, self._hashes = Owners(users_folders), FirstHashes()
        self._files = ReadFiles(self._owners, self._hashes, job_folder, first_run_started)
        self._variables = ReadVariables(self._owners, job_folder)
        self._is_script = False
        # Kept between calls: by the time that the process ends, __main__ has lost its __file__.
        self._code: set[str] = set()

    def start(self, *, script_arguments: Iterable[str] | None = None) -> None:
        """Only a script is seen from its first line, so only a script's files become the platform's `data`."""
        self._files.start()
        self._variables.start()
        if script_arguments is not None:
            self._is_script = True
            self._files.add_named(word.rpartition("=")[2] for word in script_arguments)

    def stop(self) -> None:
        self._files.stop()
        self._variables.stop()

    def describe(self) -> tuple[dict[str, Any], Context]:
        """Return the fields of the platform, and the context."""
        fields, generated = self._code_fields()
        files = self._files.report(self._code)
        unlike = [f"module:{name}" for name in generated]
        if self._is_script:
            fields["data"] = files.data
            if files.has_library_files or generated:
                unlike += ["data", "package"]
        else:
            # The process also holds trainprint's own dependencies, and whatever else it has been used for.
            unlike.append("package")
        fields |= {INSTALLED: " ".join(installed_names()), UNLIKE_FIRST_RELEASE: sorted(unlike)}
        indirect = {name: content for name, path in generated.items() if (content := self._source_hash(path))}
        context = replace(
            files.context, variables=self._variables.found(), indirect_files=indirect | files.context.indirect_files
        )
        return dict(sorted(fields.items())), context

    def _code_fields(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the fields of the imported code, and the file of each module that a library has generated."""
        fields: dict[str, Any] = {}
        packages: dict[str, list[str]] = {}
        generated = {}
        for name, path in _imported_files():
            self._code.add(path)
            if (top := name.partition(".")[0]) in _NOT_THE_USERS:
                continue
            if path.startswith(SITE_FOLDERS):
                packages.setdefault(top, []).append(path)
            elif path.startswith(STDLIB_FOLDER) or name == "__mp_main__":
                continue
            elif self._owners.of_module(name, path) is Owner.LIBRARY:
                generated[name] = path
            elif content := self._hashes.of(path):
                fields["script" if name == "__main__" else f"module:{name}"] = content
        for top, paths in packages.items():
            fields[f"package:{top}"] = describe_package(top, paths, self._hashes)
        return fields, generated

    def _source_hash(self, path: str) -> str | None:
        """Return None for a built extension, since two builds of the same source differ."""
        return self._hashes.of(path) if path.endswith(".py") else None


def _imported_files() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        try:
            # Read __dict__ directly, since asking a lazy module for an attribute makes it import everything.
            path = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(path, str):
            yield name, os.path.abspath(path)
