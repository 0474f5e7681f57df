"""Checks a whole store: every checksum, and that whatever a record refers to is there."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from trainprint.core.errors import StoreError, UsageError
from trainprint.store.baselines import move_path
from trainprint.store.files import describe_dead_link
from trainprint.store.lost_baselines import describe_loss, lost_moves
from trainprint.store.parquet import NewerFormatError
from trainprint.store.records import ID_PATTERN, Baseline, Check
from trainprint.store.store import Store, run_path, shared_paths

_RUN = re.compile(rf"runs/({ID_PATTERN})\.parquet")
_CHECK = re.compile(rf"checks/{ID_PATTERN}\.parquet")
_MOVE = re.compile(r"baselines/([0-9a-f]{24})/(\d{6,})\.parquet")


@dataclass(frozen=True)
class Problem:
    file: str
    """Relative to the store."""
    kind: Literal["damaged", "missing", "newer_format"]
    message: str


def verify_store(
    store: Store, track: Callable[[list[str]], Iterable[str]] = lambda paths: paths
) -> tuple[int, list[Problem]]:
    """Return the number of files checked, and one problem for each bad file. `track` may show progress."""
    entries = store.files.walk("")
    paths = [entry.path for entry in entries if _is_visible_parquet(entry.path)]
    dead_links = [entry.path for entry in entries if entry.is_dead_link]
    if not paths and not dead_links:
        raise UsageError(f"there is nothing to verify in the store '{store.location}'")
    present = set(paths)
    problems = {path: Problem(path, "missing", describe_dead_link(store.full_path(path))) for path in dead_links}
    # Behind a dead link, nothing shows which baselines there are.
    if not dead_links:
        problems |= {path: Problem(path, "missing", describe_loss(store, path)) for path in lost_moves(store)}

    def is_unfinished(path: str) -> bool:
        return (match := _RUN.fullmatch(path)) is not None and match[1] in store.unfinished_runs()

    for path in track(paths):
        try:
            absent = [needed for needed in _read(store, path) if needed not in present]
        except StoreError as error:
            # A file that was pruned meanwhile is no fault. If the store itself is gone, this raises.
            if store.files.exists(path):
                kind: Literal["damaged", "newer_format"] = (
                    "newer_format" if isinstance(error, NewerFormatError) else "damaged"
                )
                problems[path] = Problem(path, kind, str(error))
            continue
        for needed in absent:
            if (
                problems.keys().isdisjoint([needed, needed.partition("/")[0]])
                and not is_unfinished(needed)
                and not store.files.exists(needed)
                and store.files.exists(path)
            ):
                problems[needed] = Problem(needed, "missing", f"{store.full_path(needed)} is missing: {path} needs it")
    return len(paths), sorted(problems.values(), key=lambda problem: problem.file)


def _is_visible_parquet(path: str) -> bool:
    return path.endswith(".parquet") and "/." not in f"/{path}"


def _read(store: Store, path: str) -> Iterator[str]:
    """Verify one file, and yield the paths that it refers to."""
    if match := _RUN.fullmatch(path):
        yield from shared_paths(store.run(match[1]))
    elif _CHECK.fullmatch(path):
        check = store.read_records(path, Check)[0]
        yield from (run_path(run) for run in (check.run, check.rerun, check.baseline) if run)
    elif match := _MOVE.fullmatch(path):
        yield from (run_path(row.run) for row in store.read_records(path, Baseline))
        if int(match[2]) > 1:
            yield move_path(match[1], int(match[2]) - 1)
    else:
        with store.open_verified(path):
            pass
