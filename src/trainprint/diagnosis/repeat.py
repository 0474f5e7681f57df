"""One more execution of a job, outside any flow."""

from trainprint.core.progress import progress_bar
from trainprint.datasets.checks import checked_data
from trainprint.launch.execution import Execution
from trainprint.store.records import Run
from trainprint.store.store import Store


def train_and_store(execution: Execution, label: str, *, data_from: Store, into: Store) -> Run:
    data = checked_data(execution.settings, data_from)
    with progress_bar(label) as progress:
        execution.train(data, progress)
    return execution.store(into)
