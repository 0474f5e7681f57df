"""`device=all` for `run` and `record`: a sweep over the node's GPUs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from trainprint.cli.jobs import Jobs
from trainprint.core.errors import DeviceUnusableError

if TYPE_CHECKING:
    from trainprint.core.settings import Settings
    from trainprint.store.store import Store

T = TypeVar("T")


def over_devices(
    store: "Store", do_job: Callable[["Settings"], T], jobs: Jobs
) -> tuple[Callable[["Settings"], T], Jobs]:
    """One job for each GPU, and a `do_job` that leaves a busy one alone."""
    from trainprint.fleet.devices import on_each_device, record_if_device_unavailable

    if all(settings.device != "all" for _, settings in jobs):
        return do_job, jobs

    def if_free(settings: "Settings") -> T:
        if unavailable := record_if_device_unavailable(store, settings):
            raise DeviceUnusableError(unavailable.error)
        return do_job(settings)

    return if_free, [
        ([*(word for word in swept if not word.startswith("device=")), f"device={each.device}"], each)
        for swept, settings in jobs
        for each in on_each_device(store, settings)
    ]
