"""What `diff` said of a run against a baseline. Every run with the same bits and platform shares that answer."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from trainprint.core.diff_result import Diff
from trainprint.core.workload_spec import key_of
from trainprint.store.columns import Json, Record
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store


@dataclass(frozen=True)
class _StoredDiff(Record):
    diff: Diff

    COLUMNS: ClassVar[dict[str, Any]] = {"diff": Json(Diff.from_json)}


def add_diff(store: Store, baseline: Run, run: Run, diff: Diff) -> None:
    store.create_record(f"{diffs_folder(baseline, run)}/{new_id()}.parquet", _StoredDiff(replace(diff, report=None)))


def stored_diff(store: Store, baseline: Run, run: Run) -> Diff | None:
    """Return the newest answer that is not `inconclusive`, or else the newest."""
    folder, newest = diffs_folder(baseline, run), None
    for diff_id in reversed(store.ids(folder)):
        diff = store.read_records(f"{folder}/{diff_id}.parquet", _StoredDiff)[0].diff
        if diff.result != "inconclusive":
            return diff
        newest = newest or diff
    return newest


def claim_diff(store: Store, baseline: Run, run: Run) -> bool:
    """Return True to the first node that asks, so that a fleet does the work once."""
    return store.files.create(f"{diffs_folder(baseline, run)}/claimed", b"")


def diffs_folder(baseline: Run, run: Run) -> str:
    """It is under the baseline's id, so that `prune` deletes it with that run."""
    bits = [run.fingerprint, *(rank.final_state for rank in run.ranks)]
    return f"diffs/{baseline.run}/{key_of({'bits': bits, 'platform': run.platform})}"
