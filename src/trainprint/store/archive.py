"""Runs and baselines in one file: an uncompressed ZIP of the store's own files, under their own paths."""

import io
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from trainprint.core.errors import UsageError
from trainprint.core.files import atomic_write
from trainprint.store.baselines import Baselines, move_path
from trainprint.store.move_files import encode_whole
from trainprint.store.records import ID_PATTERN, Baseline
from trainprint.store.sketches import FILE_PATTERN, sketch_paths
from trainprint.store.store import Store, run_path, shared_paths

FORMAT = 1
MAX_BYTES = 64 << 30
MAX_FILES = 200_000
_MANIFEST = "trainprint-archive.json"
_MAX_MANIFEST_BYTES = 1 << 16
_MAX_DIRECTORY_BYTES = 1 << 25
_STEP_FILE = r"step-[0-9]{1,12}\.parquet"
_MEMBER = re.compile(
    rf"(?:runs/{ID_PATTERN}|(?:traces|rng|step-settings)/[0-9a-f]{{64}}|baselines/[0-9a-f]{{24}}/[0-9]{{6,12}})\.parquet"
    rf"|operators/{ID_PATTERN}/{_STEP_FILE}|sketches/{ID_PATTERN}/{FILE_PATTERN}",
    re.ASCII,
)


def operator_paths(store: Store, run_id: str) -> list[str]:
    names = store.files.names(f"operators/{run_id}")
    return [f"operators/{run_id}/{name}" for name in names if re.fullmatch(_STEP_FILE, name)]


def export_archive(store: Store, target: Path, run_ids: Iterable[str], states: Sequence[Baselines]) -> list[str]:
    """Write an archive, and return the ids of its runs. The same content always gives the same bytes."""
    ids = sorted({*run_ids, *(baseline.run for state in states for baseline in state.current)})
    moves = {move_path(state.key, state.number): state for state in states if state.current}
    paths = set(moves)
    if unfinished := set(ids).intersection(store.unfinished_runs()):
        raise UsageError(f"run {min(unfinished)} is still being recorded, and can be exported once it has ended")
    for run_id in ids:
        paths.update([run_path(run_id), *shared_paths(store.run(run_id)), *operator_paths(store, run_id)])
        paths.update(sketch_paths(store, run_id))
    if not paths:
        raise UsageError(f"there is nothing to export: the store '{store.location}' has no baselines. Name a run.")
    if len(paths) >= MAX_FILES:
        raise UsageError(f"an archive holds at most {MAX_FILES:,} files: export fewer runs at a time")
    try:
        with atomic_write(target) as draft:
            with zipfile.ZipFile(draft, "x") as archive:
                archive.writestr(_member(_MANIFEST, 0), json.dumps({"format": FORMAT}))
                for path in sorted(paths):
                    with _open_whole(store, path, moves.get(path)) as source:
                        member = _member(path, source.seek(0, os.SEEK_END))
                        source.seek(0)
                        with archive.open(member, "w") as sink:
                            shutil.copyfileobj(source, sink, 1 << 22)
            if draft.stat().st_size > MAX_BYTES:
                raise UsageError(f"an archive holds at most {MAX_BYTES >> 30} GiB: export fewer runs at a time")
    except OSError as error:
        raise UsageError(f"cannot write '{target}': {error.strerror or error}") from error
    return ids


def _open_whole(store: Store, path: str, state: Baselines | None) -> AbstractContextManager[BinaryIO]:
    """An archive has one move of a workload, so that one must not extend another."""
    if state and store.read_records(path, Baseline)[0].extends:
        return io.BytesIO(encode_whole(state.current))
    return store.open_verified(path)


def unpack(source: Path, folder: Path) -> None:
    """Copy the archive's members into `folder`, refusing any name that a store does not use."""
    try:
        if not source.is_file():
            raise UsageError(f"there is no file '{source}'")
        size = source.stat().st_size
        if size > MAX_BYTES:
            raise UsageError(f"'{source}' is larger than {MAX_BYTES >> 30} GiB")
        with _SizeLimitedReader(io.FileIO(source)) as file, zipfile.ZipFile(file) as archive:
            for member in _vetted_members(archive, size, source):
                target = folder / member.filename
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as content, target.open("xb") as sink:
                    shutil.copyfileobj(content, sink)
    except UsageError:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise UsageError(f"'{source}' is damaged, or is not a trainprint archive: {error}") from error
    except OSError as error:
        raise UsageError(f"cannot unpack '{source}' into a temporary folder: {error.strerror or error}") from error


def _vetted_members(archive: zipfile.ZipFile, size: int, source: Path) -> list[zipfile.ZipInfo]:
    members = archive.infolist()
    if len(members) > MAX_FILES:
        raise UsageError(f"'{source}' holds more than {MAX_FILES:,} files")
    packed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    if packed or sum(member.file_size for member in members) > size:
        raise UsageError(f"'{source}' unpacks to more than its own size, which no trainprint archive does")
    names = archive.namelist()
    if _MANIFEST not in names or len(set(names)) < len(names):
        raise ValueError(f"it must hold {_MANIFEST}, and each file once")
    with archive.open(_MANIFEST) as file:
        manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise ValueError(f"{_MANIFEST} states no format")
    if manifest["format"] > FORMAT:
        raise UsageError(
            f"'{source}' has format {manifest['format']}, and this release reads up to format {FORMAT}: "
            "upgrade trainprint"
        )
    for name in names:
        if name != _MANIFEST and not _MEMBER.fullmatch(name):
            raise ValueError(f"it holds {name[:200]!r}")
    return [member for member in members if member.filename != _MANIFEST]


def _member(path: str, size: int) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(path)
    member.file_size, member.create_system, member.external_attr = size, 3, 0o100644 << 16
    return member


class _SizeLimitedReader(io.BufferedReader):
    """zipfile reads the list of members whole, however long the archive says it is."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _MAX_DIRECTORY_BYTES:
            raise ValueError(f"its list of files is longer than {_MAX_DIRECTORY_BYTES >> 20} MiB")
        return super().read(size)
