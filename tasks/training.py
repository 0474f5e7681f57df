"""The tasks from a data file to a stored run."""

from trainprint.core.progress import progress_bar
from trainprint.core.settings import Settings
from trainprint.datasets.cache import PreparedData
from trainprint.datasets.checks import checked_data
from trainprint.launch.execution import Execution
from trainprint.store.store import Store
from trainprint.tasks.task import task


@task
def prepare_data(settings: Settings, store: Store) -> PreparedData | None:
    return checked_data(settings, store)


@task
def train(execution: Execution, data: PreparedData | None, label: str) -> None:
    with progress_bar(label) as progress:
        execution.train(data, progress)


@task
def store_fingerprints(execution: Execution, store: Store) -> str:
    """Store the run, and return its id."""
    return execution.store(store).run
