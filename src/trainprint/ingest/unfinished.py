"""Stores the steps of a `trainprint.record` that has not ended, from outside the training's process."""

import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from trainprint.core.platform import Platform
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.ingest.storing import add_recorded, store_or_keep
from trainprint.recorder.spool import SPOOL_SUFFIX
from trainprint.store.records import Run
from trainprint.store.snapshots import STILL_RUNNING, add_snapshot, drop_snapshots
from trainprint.store.store import Store, run_path


def spooled_bytes(folder: Path) -> int:
    return sum(spool.stat().st_size for spool in folder.glob(f"*{SPOOL_SUFFIX}"))


def publish_snapshot(folder: Path, store: str, draft: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as staged:
        run = add_recorded(folder, _incomplete(draft, STILL_RUNNING), Store(staged))
        add_snapshot(Store(store).files, run.run, Path(staged))


def store_orphaned(folder: Path, store: str, draft: dict[str, Any]) -> None:
    run, opened = _incomplete(draft, "the process ended inside the 'with' block"), Store(store)

    def add_unless_stored(target: Store) -> Run:
        # The process may have died just after it stored the run.
        return target.run(run.run) if target.files.exists(run_path(run.run)) else add_recorded(folder, run, target)

    store_or_keep(opened, add_unless_stored)
    drop_snapshots(opened.files, run.run)


def _incomplete(draft: dict[str, Any], error: str) -> Run:
    started, workload = datetime.fromisoformat(draft["started"]), WorkloadSpec(draft["workload"])
    platform = Platform(draft["platform"])
    return Run(draft["run"], draft["name"], draft["node"], started, "incomplete", workload, platform, error=error)
