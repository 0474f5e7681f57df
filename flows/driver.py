"""The one driver of jobs, for the command line, schedules and workers.

A job runs in the current Prefect flow, in a new one on the user's server or an embedded one, or without Prefect.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from trainprint.core.errors import DeviceUnusableError, EvidenceError, TrainprintError
from trainprint.core.imports import quick_imports
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.fleet.devices import DeviceJob, NodeDevices
from trainprint.flows.server import Server, health_problem, prepare_prefect
from trainprint.jobs.results import JobResult
from trainprint.launch.execution import Execution
from trainprint.launch.multi_node import MultiNodeJob, multi_node_position
from trainprint.store.records import Check, Run
from trainprint.store.store import Store
from trainprint.tasks.task import in_flow, tasks_started

Result = TypeVar("Result", Check, Run)
Chain = Callable[[Execution, Store], Result]
Jobs = Sequence[tuple[list[str], Settings]]
"""Each job's swept overrides, and its settings."""
_FLUSH_SECONDS = 10


class Driver:
    """A context manager that owns the embedded server, which starts with the first job that needs it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stack = ExitStack()
        self._server: Server | None = None
        self._flow_runs: list[Any] = []
        self._multi_node_jobs: dict[tuple[str, int, int], MultiNodeJob] = {}

    @property
    def is_silent(self) -> bool:
        """This command is a task of an allocation, whose first task prints the outcome for all."""
        return any(multi_node_job.is_silent for multi_node_job in self._multi_node_jobs.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stack:
            if self._server and self._flow_runs:
                self._wait_for_history(self._server)

    def run_jobs(
        self, jobs: Jobs, *, judge: bool, spare_busy_devices: bool = False, rerun_of: str | None = None
    ) -> Iterator[JobResult]:
        """Run every job on each of its devices, whatever becomes of the jobs before it.

        `device=all` always leaves a busy device alone. Other jobs do so only with `spare_busy_devices`.
        """
        from trainprint.flows.chains import check_chain, record_chain, run_chain
        from trainprint.verdicts.policy import Policy

        self._store.files.require_writable()
        devices = NodeDevices(self._store)
        expanded = [
            (swept, job, each)
            for swept, job in jobs
            for each in (devices.jobs_for(job) if spare_busy_devices or job.device == "all" else [DeviceJob(job)])
        ]
        for number, (swept, job, each) in enumerate(expanded, 1):
            overrides, settings = swept, each.settings
            if job.device == "all":
                overrides = [*(word for word in swept if not word.startswith("device=")), f"device={each.device_name}"]
            if overrides:
                announce(f"job {number} of {len(expanded)}: {' '.join(overrides)}")
            try:
                if (unavailable := devices.record_if_unavailable(each)) and judge:
                    result = JobResult(overrides, check=check_chain(self._store, unavailable, Policy.of(settings)))
                elif unavailable:
                    result = JobResult(overrides, run=unavailable, error=DeviceUnusableError(unavailable.error))
                elif judge:
                    result = JobResult(overrides, check=self._run_job("run", settings, run_chain, rerun_of))
                else:
                    result = JobResult(overrides, run=self._run_job("record", settings, record_chain, rerun_of))
            except TrainprintError as error:
                result = JobResult(overrides, error=error)
            yield result

    def run(self, settings: Settings) -> Check:
        """Run and judge one job on one device."""
        (result,) = self.run_jobs([([], settings)], judge=True)
        if result.error:
            raise result.error
        assert result.check is not None
        return result.check

    def _run_job(self, verb: str, settings: Settings, chain: Chain[Result], rerun_of: str | None) -> Result:
        # A worker's job is its own, even where the worker was started by srun.
        if in_flow() or (position := multi_node_position(settings)) is None:
            return self._lead(verb, Execution(settings, rerun_of=rerun_of), chain)
        if position not in self._multi_node_jobs:
            self._multi_node_jobs[position] = self._stack.enter_context(MultiNodeJob(settings, self._store, position))
        job = self._multi_node_jobs[position]
        return job.share(settings, lambda: self._lead(verb, Execution(settings, multi_node_job=job), chain))

    def _lead(self, verb: str, execution: Execution, chain: Chain[Result]) -> Result:
        needs_flow = execution.settings.orchestrator == "prefect" and not in_flow()
        if needs_flow and self._server is None and not os.environ.get("PREFECT_API_URL"):
            self._server = self._stack.enter_context(Server.embedded())
        with execution:
            if not needs_flow:
                return chain(execution, self._store)
            return self._as_flow(verb, execution.settings, lambda: chain(execution, self._store))

    def _as_flow(self, verb: str, settings: Settings, chain: Callable[[], Result]) -> Result:
        prepare_prefect()
        with quick_imports():
            import prefect.flow_engine  # noqa: F401
            from prefect.runtime import flow_run

            from trainprint.flows.in_process import run_as_flow
            from trainprint.flows.outcomes import state_of_job
        if verb == "run":
            from trainprint.verdicts import suites

            # The library loads while the server is still starting.
            suites.get_ready(settings.expectations)

        def work() -> Result:
            self._flow_runs.append(flow_run.id)
            return chain()

        def state_of(outcome: Result) -> Any:
            result = JobResult([], check=outcome) if isinstance(outcome, Check) else JobResult([], run=outcome)
            return state_of_job(result)

        # A script's arguments may hold secrets.
        shown = {"settings": settings.model_dump(mode="json", exclude={"script"})}
        with _connected(self._server):
            return run_as_flow(f"trainprint-{verb}", f"{settings.name[:80]} on {settings.node}", shown, work, state_of)

    def _wait_for_history(self, server: Server) -> None:
        """Task states travel as events, which a server that stops too soon would drop."""
        from prefect.client.orchestration import get_client
        from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        with _connected(server), get_client(sync_client=True) as client:
            APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
            EventsWorker.drain_all(timeout=_FLUSH_SECONDS)
            last = FlowRunFilter(id=FlowRunFilterId(any_=self._flow_runs[-1:]))
            deadline = time.monotonic() + _FLUSH_SECONDS
            while time.monotonic() < deadline:
                states = [task_run.state for task_run in client.read_task_runs(flow_run_filter=last)]
                if sum(bool(state and state.is_final()) for state in states) >= tasks_started(self._flow_runs[-1]):
                    return
                time.sleep(0.05)


def _connected(server: Server | None) -> Any:
    from prefect import settings

    if server:
        server.wait_until_ready()
        return settings.temporary_settings(
            {settings.PREFECT_API_URL: server.api_url, settings.PREFECT_API_AUTH_STRING: server.auth}
        )
    url = os.environ["PREFECT_API_URL"]
    if problem := health_problem(url, 30):
        where = urlsplit(url).netloc.rpartition("@")[2]
        raise EvidenceError(f"the Prefect server at {where} (PREFECT_API_URL) does not answer: {problem}")
    return settings.temporary_settings({settings.PREFECT_API_URL: url})
