"""One more execution of a job, outside any flow."""

from trainprint.checks.suites import checked_data
from trainprint.engines.execution import Execution
from trainprint.report.progress import progress_bar
from trainprint.store.records import Run
from trainprint.store.store import Store


def train_and_store(execution: Execution, label: str, *, data_from: Store, into: Store) -> Run:
    data = checked_data(execution.settings, data_from)
    with progress_bar(label) as progress:
        execution.train(data, progress)
    return execution.store(into)
