"""Finds the run that a user names: by id, as `NAME@latest` or `NAME@baseline`, or in an archive."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.store.baselines import all_baselines
from trainprint.store.importing import import_archive
from trainprint.store.records import Run
from trainprint.store.store import Store

Reference = str | os.PathLike[str]
_BASELINE = "@baseline"
_MAX_CHOICES_SHOWN = 5


def find_run(store: Store, reference: str) -> Run:
    """Find a run of the store."""
    if reference.endswith(_BASELINE):
        return _baseline(store, reference.removesuffix(_BASELINE))
    if _is_archive(reference):
        raise UsageError(f"this command needs a run in the store. Add it first: trainprint import {reference}")
    return store.find_run(reference)


@contextmanager
def opened_run(store: Store, reference: Reference) -> Iterator[tuple[Store, Run]]:
    """Yield the run with the store that holds it. An archive is unpacked into a store that lasts as long as this."""
    if not _is_archive(reference):
        yield store, find_run(store, os.fspath(reference))
        return
    with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
        run_ids = import_archive(unpacked := Store(folder), Path(reference)).runs
        if len(run_ids) != 1:
            raise UsageError(f"'{reference}' holds {len(run_ids)} runs. Import it, and name one of them.")
        yield unpacked, unpacked.run(run_ids[0])


def _is_archive(reference: Reference) -> bool:
    if not isinstance(reference, str):
        return True
    return not reference.endswith(("latest", _BASELINE)) and (reference.endswith(".zip") or os.path.isfile(reference))


def _baseline(store: Store, name: str) -> Run:
    """Of a workload's baselines for several platforms, return the one that was set last."""
    baselines, damage = all_baselines(store)
    newest = {each.key: each for each in sorted(baselines, key=lambda each: each.number) if each.name == name}
    if not newest and damage:
        raise damage[0]
    if not newest:
        hint = did_you_mean(name, {each.name for each in baselines})
        raise UsageError(f"no baseline is named '{name}' in the store '{store.location}'.{hint}")
    first, *others = newest.values()
    if others:
        settings = ", ".join(dict.fromkeys(key for each in others for key in first.workload.changes_to(each.workload)))
        runs = ", ".join(each.run for each in list(newest.values())[:_MAX_CHOICES_SHOWN])
        raise UsageError(f"'{name}' has {len(newest)} baselines, which differ in {settings}. Name one run: {runs}")
    return store.run(first.run)
