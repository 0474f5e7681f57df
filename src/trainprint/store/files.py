"""The few file operations that a store needs, on a local or network folder."""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from trainprint.core.errors import DamagedFileError, StoreError, UsageError


class Entry(NamedTuple):
    path: str
    size: int
    modified: float
    is_dead_link: bool = False


class Listing(NamedTuple):
    """What is directly in a folder, in no order and with the hidden files."""

    names: list[str]
    entry: Callable[[str], Entry | None]
    """Takes a name. It gives None for a folder, or a file that has gone. On a disk each call costs a request."""


class Files(Protocol):
    """Paths are relative, with forward slashes. A file appears whole or not at all, and never changes."""

    location: str

    def open(self, path: str) -> BinaryIO:
        """Open a seekable file for reading, or raise FileNotFoundError."""

    def create(self, path: str, content: bytes | Path) -> bool:
        """Write a new file. If it exists already, write nothing and return False."""

    def exists(self, path: str) -> bool: ...

    def names(self, folder: str) -> list[str]:
        """List the files and folders directly in `folder`, sorted. A missing folder is empty."""

    def listing(self, folder: str) -> Listing:
        """List a folder that may be too large to sort, or to ask for the time of every file."""

    def walk(self, folder: str) -> list[Entry]:
        """List every file at any depth below `folder`, sorted, including hidden ones."""

    def delete(self, path: str) -> None: ...

    def require_writable(self) -> None: ...


def open_files(location: str) -> Files:
    if location.startswith("s3://"):
        from trainprint.store.s3_files import S3Files

        return S3Files(location)
    # pathlib makes s3:/bucket of a URL, and each node would then fill a local folder of that name.
    if "://" in location or re.match(r"s3:/", location, re.IGNORECASE):
        raise UsageError(f"a store is a folder or an s3:// URL, and this one starts with '{location.split(':')[0]}:'")
    return FolderFiles(Path(location))


class FolderFiles:
    _PROBE_BYTES = 1 << 20

    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self.location = str(self._root)
        if os.path.isfile(self._root):
            raise UsageError(f"the store '{self.location}' is a file, not a folder")

    def open(self, path: str) -> BinaryIO:
        with self._explained("read"):
            return open(f"{self.location}/{path}", "rb")

    def create(self, path: str, content: bytes | Path) -> bool:
        target = self._root / path
        if self.exists(path):
            return False
        with self._explained("write to"), self._draft(target.parent, content) as draft:
            try:
                # A link fails if the name is taken, also on NFS, where a rename would replace the file.
                os.link(draft, target)
            except FileExistsError:
                # NFS says so too when it repeats a request that had succeeded.
                return draft.stat().st_nlink > 1
            _sync_folder(target.parent)
        return True

    def exists(self, path: str) -> bool:
        with self._explained("read"):
            return (self._root / path).exists()

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self.listing(folder).names if not name.startswith("."))

    def listing(self, folder: str) -> Listing:
        def entry(name: str) -> Entry | None:
            with suppress(FileNotFoundError), self._explained("read"):
                status = os.lstat(f"{self.location}/{folder}/{name}")
                if not stat.S_ISDIR(status.st_mode):
                    return Entry(f"{folder}/{name}", status.st_size, status.st_mtime)
            return None

        try:
            with self._explained("read"):
                return Listing(os.listdir(self._root / folder), entry)
        except FileNotFoundError:
            self._require_no_dead_link(folder)
            return Listing([], entry)

    def walk(self, folder: str) -> list[Entry]:
        self._require_no_dead_link(folder)
        entries = []
        with suppress(FileNotFoundError), self._explained("read"), os.scandir(self._root / folder) as listing:
            for found in listing:
                path = f"{folder}/{found.name}".lstrip("/")
                # One of the store's own folders may be a link to another disk. Deeper links are not followed.
                if found.is_dir(follow_symlinks=not folder):
                    entries += self.walk(path) if found.name != "lost+found" else []
                    continue
                with suppress(FileNotFoundError):
                    status = found.stat(follow_symlinks=False)
                    is_dead_link = found.is_symlink() and not os.path.exists(found)
                    entries.append(Entry(path, status.st_size, status.st_mtime, is_dead_link))
        return sorted(entries)

    def delete(self, path: str) -> None:
        with self._explained("delete from"):
            (self._root / path).unlink(missing_ok=True)
        if path.count("/") > 1:
            with suppress(OSError):
                (self._root / path).parent.rmdir()

    def require_writable(self) -> None:
        with self._explained("write to"), self._draft(self._root / "runs", bytes(self._PROBE_BYTES)) as draft:
            # Some file systems have no links, and a run could then not be published after its training.
            link = draft.with_suffix(".link.draft")
            os.link(draft, link)
            link.unlink()

    def _require_no_dead_link(self, folder: str | Path) -> None:
        """A folder on a disk that is away must not read as an empty one."""
        for place in (path := self._root / folder, *path.parents):
            if os.path.exists(place):
                return
            if os.path.islink(place):
                raise DamagedFileError(describe_dead_link(str(place)))

    @contextmanager
    def _draft(self, folder: Path, content: bytes | Path) -> Iterator[Path]:
        """Write the content under a hidden name, which Parquet readers ignore."""
        self._require_no_dead_link(folder)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{uuid.uuid4().hex}.draft"
        try:
            with draft.open("xb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError):
                raise
            raise StoreError(f"cannot {verb} the store '{self.location}': {error.strerror or error}") from error


def describe_dead_link(path: str) -> str:
    return f"the store's link {path} leads to {os.readlink(path)}, which is missing"


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
