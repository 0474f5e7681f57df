"""Stores the run of a job's spools. A run that the store cannot take is kept in an archive."""

import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainprint.core.errors import StoreError, UsageError
from trainprint.core.signals import signals_deferred
from trainprint.ingest.runs import ingest_run
from trainprint.store.archive import export_archive
from trainprint.store.records import Run
from trainprint.store.store import Store


def store_or_keep(store: Store, add_to: Callable[[Store], Run]) -> Run:
    """Call `add_to`, which writes a whole run to the store that it is given.

    If the store fails, the run goes into an archive, and the StoreError names that file.
    """
    with signals_deferred():
        try:
            return add_to(store)
        except StoreError as error:
            if (archive := _keep(add_to)) is None:
                raise StoreError(f"{error}. The run is lost, since no archive could be written either.") from error
            command = shlex.join(["trainprint", "import", str(archive), "--store", store.location])
            raise StoreError(f"{error}. The run is kept in {archive} and can be added later: {command}") from error


def add_recorded(folder: Path, draft: Run, store: Store) -> Run:
    """Store the run of a `trainprint.record`."""
    store.add_run(run := ingest_run(store, folder, draft, warmup=1))
    return run


def _keep(add_to: Callable[[Store], Run]) -> Path | None:
    # The current folder comes first, since a scheduler empties a job's TMPDIR when the job ends.
    for place in (Path(), Path(tempfile.gettempdir())):
        with suppress(OSError, StoreError, UsageError):
            with tempfile.TemporaryDirectory(prefix=".trainprint-", dir=place) as folder:
                run = add_to(staged := Store(folder))
                archive = place.absolute() / f"trainprint-run-{run.run}.zip"
                export_archive(staged, archive, [run.run], [])
            return archive
    return None
