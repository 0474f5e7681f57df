"""Sorts the files that a user's training reads into its data, what libraries read for it, and its own output."""

import importlib.util
import os
import stat
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FrameType

from trainprint.core.context import Context
from trainprint.recorder import file_events
from trainprint.recorder.file_events import Access
from trainprint.recorder.hashing import WHOLE_FILE_BYTES, FirstHashes, combined, hash_if_readable, modified_at
from trainprint.recorder.owners import OWN_FOLDER, Caller, Line, Owner, Owners
from trainprint.recorder.packages import SITE_FOLDERS, STDLIB_FOLDER
from trainprint.recorder.shared_paths import LEFT_BY_FIRST_RUN, READ_BY_WORKERS, SharedPaths, is_data_worker

MAX_FILES = 1000
_MAX_EXTRA_BYTES = 1 << 30
_SETTINGS_FILE_BYTES = 1 << 20
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/", "/run/")
_METADATA_FOLDERS = (".egg-info/", ".dist-info/", "/__pycache__/")
_CODE_SUFFIXES = (".py", ".pyc", ".so")


@dataclass
class _File:
    size: int
    hash_when_opened: str | None = None
    accesses: set[Access] = field(default_factory=set)
    """It is empty for a file that was only named in a command or a call."""
    is_users: bool = False
    """The user's code opened it, or the command names it."""
    given_on: set[Line] = field(default_factory=set)
    """The lines on which the user's code gave it, or its folder, to a library that then read it."""


@dataclass(frozen=True)
class FileReport:
    data: str
    """The hash of the files that are part of the platform."""
    context: Context
    has_library_files: bool
    """Libraries read or wrote files that are not part of the platform."""


class ReadFiles:
    def __init__(self, owners: Owners, hashes: FirstHashes, job_folder: str, first_run_started: float | None) -> None:
        self._owners, self._hashes, self._first_run_started = owners, hashes, first_run_started
        self._began, self._working_folder = time.time(), os.path.join(os.getcwd(), "")
        self._job_folder = os.path.join(job_folder, "")
        self._read_by_workers = SharedPaths(job_folder, READ_BY_WORKERS)
        self._left_by_first_run = SharedPaths(job_folder, LEFT_BY_FIRST_RUN)
        self._files: dict[str, _File] = {}
        self._written: set[str] = set()
        # On these lines of the user's code, a library wrote a file or read one of its own choosing.
        self._caching_lines: set[Line | None] = set()
        self._given_to_libraries: set[str] = set()

    def start(self) -> None:
        file_events.listen(self._on_open)

    def stop(self) -> None:
        file_events.stop_listening(self._on_open)

    def add_named(self, paths: Iterable[str]) -> None:
        """Count the files that the command names as data, since C code may be what reads them."""
        for path in map(os.path.abspath, paths):
            self._owners.note_load(path, Caller(Owner.USER))
            if not self._is_ignored(path) and (file := self._see(path)):
                file.is_users = True

    def report(self, code: Collection[str]) -> FileReport:
        """`code` holds the files of the imported modules, which are not data."""
        for path in [*sorted(self._given_to_libraries), *self._read_by_workers.read()]:
            self._see(path)
        context, data = Context(), []
        bytes_left = _MAX_EXTRA_BYTES
        for path, file in list(self._files.items()):
            if path in code:
                continue
            name = self._name(path)
            # A library that keeps files of its own may read the user's only while its cache is cold.
            is_direct = file.is_users or bool(file.given_on - self._caching_lines)
            if self._is_output(path):
                if file.accesses and file.hash_when_opened and (left := hash_if_readable(path)):
                    self._add_saved_back(context, name, file, left, is_direct=is_direct)
            elif is_direct and not path.startswith(SITE_FOLDERS) and file.accesses != {Access.UPDATE}:
                data.append(content := self._hashes.of(path))
                _add(context, name, content, is_direct=True)
            elif len(context.indirect_files) < MAX_FILES and min(file.size, WHOLE_FILE_BYTES) <= bytes_left:
                bytes_left -= min(file.size, WHOLE_FILE_BYTES)
                _add(context, name, self._hashes.of(path), is_direct=is_direct)
        return FileReport(combined(data), context, has_library_files=bool(self._caching_lines))

    def _on_open(self, path: str, access: Access, frame: FrameType | None) -> None:
        is_installed = path.startswith((*SITE_FOLDERS, STDLIB_FOLDER))
        is_code = access is not Access.WRITE and path.endswith(_CODE_SUFFIXES)
        if is_code and not is_installed:
            source = importlib.util.source_from_cache(path) if "/__pycache__/" in path else path
            self._owners.note_load(source, self._owners.caller(frame))
        if (is_code and is_installed) or access is Access.LOAD or self._is_ignored(path):
            return
        caller = self._owners.caller(frame)
        if caller.owner is Owner.TRAINPRINT or (is_code and caller.is_importing):
            return
        is_given = path in caller.paths or os.path.dirname(path) in caller.paths
        is_librarys = caller.owner is Owner.LIBRARY and not is_installed
        is_cached = not is_installed and self._owners.is_in_declared_cache(path)
        if is_librarys and len(self._given_to_libraries) < MAX_FILES:
            self._given_to_libraries.update(given for given in caller.paths if not self._is_ignored(given))
        if is_cached or (is_librarys and (access is Access.WRITE or (not is_given and os.path.isfile(path)))):
            self._caching_lines.add(caller.line)
        if access is Access.WRITE:
            self._written.add(path)
        elif not (is_librarys and not is_given and self._owners.is_in_cache_folder(path)):
            self._note_read(path, access, caller, is_given=is_given, is_cached=is_cached)

    def _note_read(self, path: str, access: Access, caller: Caller, *, is_given: bool, is_cached: bool) -> None:
        started = self._first_run_started
        if started and not is_cached and started <= modified_at(path) < self._began and os.path.isfile(path):
            self._left_by_first_run.add(self._name(path))
        if is_data_worker():
            self._read_by_workers.add(path)
        elif file := self._see(path):
            if not file.accesses and file.size <= _SETTINGS_FILE_BYTES and len(self._files) <= MAX_FILES:
                file.hash_when_opened = self._hashes.of(path)
            file.accesses.add(access)
            file.is_users |= caller.owner is Owner.USER and not is_cached
            if is_given and caller.line:
                file.given_on.add(caller.line)

    def _see(self, path: str) -> _File | None:
        """Return what is known of a file, or None if it is no regular file or this run has made it."""
        if path not in self._files:
            try:
                status = os.stat(path)
            except OSError:
                return None
            if not stat.S_ISREG(status.st_mode) or self._is_output(path):
                return None
            self._files[path] = _File(status.st_size)
        return self._files[path]

    def _is_ignored(self, path: str) -> bool:
        if path.endswith(".pyc") or any(folder in path for folder in _METADATA_FOLDERS):
            return True
        if path.startswith((OWN_FOLDER, self._job_folder)):
            return True
        return path.startswith((*_SYSTEM_FOLDERS, STDLIB_FOLDER)) and not path.startswith((*SITE_FOLDERS, "/dev/shm/"))

    def _is_output(self, path: str) -> bool:
        """Say whether the file was written during this run. Times show that for C code and other processes too."""
        # SQLite may keep its changes in a second file, which stays empty while the database is only read.
        journal = f"{path}-wal"
        has_journal = os.path.isfile(journal) and os.path.getsize(journal) > 0
        # The extra second allows for a file server's clock.
        return path in self._written or self._began <= modified_at(journal if has_journal else path) <= time.time() + 1

    def _add_saved_back(self, context: Context, name: str, file: _File, left: str, *, is_direct: bool) -> None:
        if left == file.hash_when_opened and file.accesses != {Access.UPDATE}:
            _add(context, name, left, is_direct=is_direct)
        elif is_direct:
            # A library that rewrites a file of its own choosing is keeping its books, as a logger does.
            context.rewritten_files[name] = left

    def _name(self, path: str) -> str:
        """Shorten a path, so that it is the same in another checkout or environment."""
        for folder in SITE_FOLDERS:
            if path.startswith(folder):
                return f"site-packages/{path.removeprefix(folder)}"
        return path.removeprefix(self._working_folder)


def _add(context: Context, name: str, content: str | None, *, is_direct: bool) -> None:
    """Add a file to the context. Which files fit under the limit may vary, so beyond it they count as indirect."""
    files = context.files if is_direct and len(context.files) < MAX_FILES else context.indirect_files
    if content and len(files) < MAX_FILES:
        files[name] = content
