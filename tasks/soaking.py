"""The task that soaks a device."""

from trainprint.core.errors import StoreError
from trainprint.core.progress import announce, progress_bar
from trainprint.datasets.cache import PreparedData
from trainprint.jobs.soak import Soak
from trainprint.launch.execution import Execution
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.checking import store_check
from trainprint.tasks.task import task
from trainprint.verdicts.policy import Policy


@task
def soak(store: Store, execution: Execution, data: PreparedData | None, policy: Policy, first: Check) -> Check:
    soaking = Soak(store, policy, first)
    try:
        with progress_bar("soaking, in seconds") as progress:
            soaking.run(execution, data, progress)
    except StoreError as error:
        announce(f"the soak ends here: {error}")
    except BaseException:
        # Hours of evidence must outlive Ctrl-C.
        check = soaking.verdict()
        announce(f"{check.verdict}: {check.reason}")
        store_check(store, check)
        raise
    return soaking.verdict()
