"""Takes an archive into a store. Nothing is written until all of it has been unpacked and vetted elsewhere."""

import tempfile
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Literal

from trainprint.core.errors import DamagedFileError, StoreError, UsageError
from trainprint.store import claims, parquet
from trainprint.store.archive import operator_paths, unpack
from trainprint.store.baselines import Baselines, move_numbers, move_path, workload_keys
from trainprint.store.records import Baseline, Run
from trainprint.store.sketches import sketch_paths, vet_sketches
from trainprint.store.store import MAX_RECORD_BYTES, Store, run_path, shared_paths
from trainprint.store.vetting import RunVetter, vet_fields

OnConflict = Literal["fail", "keep", "replace"]
MAX_PLATFORMS = 1000
MAX_OPERATORS = 10_000_000


@dataclass
class Imported:
    runs: list[str] = field(default_factory=list)
    known_runs: list[str] = field(default_factory=list)
    baselines: list[Baseline] = field(default_factory=list)
    kept: list[Baseline] = field(default_factory=list)
    """The store's own baselines that differ from the archive's, and stay."""
    replaced: list[Baseline] = field(default_factory=list)


def import_archive(store: Store, source: Path, on_conflict: OnConflict = "fail") -> Imported:
    with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
        unpack(source, Path(folder))
        staged = Store(folder)
        try:
            run_ids, baselines = _vetted(staged)
        except StoreError as error:
            raise UsageError(f"'{source}' is refused: {str(error).replace(f'{staged.location}/', '')}") from error
        for run_id in run_ids:
            path = run_path(run_id)
            if store.files.exists(path) and not _is_same_file(store, staged, path):
                store.run(run_id)
                raise UsageError(f"'{source}' is refused: the store has another run with the id {run_id}")
        for baseline in baselines:
            _rivals(Baselines.at(store, baseline.key), baseline, on_conflict)

        imported = Imported()
        for run_id in run_ids:
            (imported.runs if _add_run(store, staged, staged.run(run_id)) else imported.known_runs).append(run_id)
        for baseline in baselines:
            _add_baseline(store, baseline, f"imported from {source.name}", on_conflict, imported)
        return imported


def _vetted(staged: Store) -> tuple[list[str], list[Baseline]]:
    run_ids, vetter = staged.ids("runs"), RunVetter(staged)
    if not run_ids:
        raise DamagedFileError("it holds no run")
    unused = {entry.path for entry in staged.files.walk("") if not entry.path.startswith("baselines/")}
    for run in map(staged.run, run_ids):
        vetter.vet(run)
        operators = operator_paths(staged, run.run)
        for path in operators:
            parquet.decode_bounded(staged.read_bytes(path, MAX_RECORD_BYTES), path, MAX_OPERATORS)
        vet_sketches(staged, run.run)
        unused -= {run_path(run.run), *shared_paths(run), *operators, *sketch_paths(staged, run.run)}
    if unused:
        raise DamagedFileError(f"{min(unused)} belongs to none of its runs")
    return run_ids, [baseline for key in workload_keys(staged) for baseline in _vetted_baselines(staged, key)]


def _vetted_baselines(staged: Store, key: str) -> list[Baseline]:
    if staged.read_records(path := move_path(key, max(move_numbers(staged, key))), Baseline)[0].extends is not None:
        raise DamagedFileError(f"{path} holds only a part of its workload's baselines")
    baselines = Baselines.at(staged, key).current
    if len(baselines) > MAX_PLATFORMS:
        raise DamagedFileError(f"workload {key} has more than {MAX_PLATFORMS} platforms")
    for baseline in baselines:
        vet_fields(baseline, f"baselines/{key}")
        run = staged.run(baseline.run)
        if run.unfit_as_baseline:
            raise DamagedFileError(f"run {run.run} cannot be a baseline: {run.unfit_as_baseline}")
        if (run.fingerprint, run.workload.key, baseline.key) != (baseline.fingerprint, key, key):
            raise DamagedFileError(f"run {run.run} is not the one that was made the baseline")
    if not all(one.platform.changes_to(other.platform) for one, other in combinations(baselines, 2)):
        raise DamagedFileError(f"workload {key} has two baselines for one platform")
    # In their order of old, since the newest wins between platforms that are equally near.
    return sorted(baselines, key=lambda baseline: baseline.number)


def _is_same_file(store: Store, staged: Store, path: str) -> bool:
    content = Path(staged.full_path(path)).read_bytes()
    with store.files.open(path) as file:
        return file.read(len(content) + 1) == content


def _add_run(store: Store, staged: Store, run: Run) -> bool:
    """Add a run, and return False if the store had it. A run that was made here takes no unhashed files."""
    marker = f"imported/{run.run}"
    with claims.claimed(store.files, run.run):
        for path in shared_paths(run):
            store.add_shared(path, Path(staged.full_path(path)), run.run)
        if not store.files.exists(run_path(run.run)):
            store.files.create(marker, b"")
        if store.files.exists(marker):
            for path in (*operator_paths(staged, run.run), *sketch_paths(staged, run.run)):
                store.files.create(path, Path(staged.full_path(path)))
        created = store.files.create(run_path(run.run), Path(staged.full_path(run_path(run.run))))
        store.release_shared(run)
    return created


def _add_baseline(store: Store, baseline: Baseline, reason: str, on_conflict: OnConflict, imported: Imported) -> None:
    run = store.run(baseline.run)
    while True:
        state = Baselines.at(store, baseline.key)
        rivals = _rivals(state, baseline, on_conflict)
        if rivals and on_conflict == "keep":
            imported.kept += rivals
            return
        if not rivals and _of_platform(state, baseline):
            return
        if moved := state.move(
            run, baseline.platform, action="import", provisional=baseline.provisional, reason=reason
        ):
            imported.baselines.append(moved)
            imported.replaced += rivals
            return


def _of_platform(state: Baselines, baseline: Baseline) -> list[Baseline]:
    return [known for known in state.current if not known.platform.changes_to(baseline.platform)]


def _rivals(state: Baselines, baseline: Baseline, on_conflict: OnConflict) -> list[Baseline]:
    """Return the store's baselines that `baseline` would displace, and that have other bits."""
    rivals = [known for known in _of_platform(state, baseline) if known.fingerprint != baseline.fingerprint]
    if rivals and on_conflict == "fail":
        raise UsageError(
            f"the archive's baseline of {baseline.name!r} (run {baseline.run}) differs from the store's (run "
            f"{rivals[0].run}) on the same platform. Choose with --on-conflict keep or --on-conflict replace."
        )
    return rivals
