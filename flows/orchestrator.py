"""Runs a chain as a Prefect flow, on the user's server or an embedded one, or with no orchestrator at all."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from trainprint.core.errors import EvidenceError, TrainprintError
from trainprint.core.imports import quick_imports
from trainprint.core.settings import Settings
from trainprint.flows.server import Server, health_problem, prepare_prefect
from trainprint.launch.execution import Execution
from trainprint.launch.multi_node import MultiNodeJob, multi_node_position
from trainprint.store.records import Check, Run
from trainprint.store.store import Store

Result = TypeVar("Result", Check, Run)
_FLUSH_SECONDS = 10


class Orchestrator:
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

    def run(self, settings: Settings) -> Check:
        from trainprint.flows.chains import run_chain

        return self._job("run", settings, run_chain)

    def record(self, settings: Settings) -> Run:
        from trainprint.flows.chains import record_chain

        return self._job("record", settings, record_chain)

    def _job(self, verb: str, settings: Settings, chain: Callable[[Execution, Store], Result]) -> Result:
        self._store.files.require_writable()
        if (place := multi_node_position(settings)) is None:
            return self._lead(verb, settings, chain)
        if place not in self._multi_node_jobs:
            self._multi_node_jobs[place] = self._stack.enter_context(MultiNodeJob(settings, self._store, place))
        return self._multi_node_jobs[place].share(settings, lambda: self._lead(verb, settings, chain))

    def _lead(self, verb: str, settings: Settings, chain: Callable[[Execution, Store], Result]) -> Result:
        with_prefect = settings.orchestrator == "prefect"
        if with_prefect and self._server is None and not os.environ.get("PREFECT_API_URL"):
            self._server = self._stack.enter_context(Server.embedded())
        with Execution(settings) as execution:
            if not with_prefect:
                return chain(execution, self._store)
            return self._as_flow(verb, settings, lambda: chain(execution, self._store))

    def _as_flow(self, verb: str, settings: Settings, chain: Callable[[], Result]) -> Result:
        prepare_prefect()
        with quick_imports():
            import prefect.flow_engine
            from prefect.runtime import flow_run
            from prefect.states import Completed, Failed

        outcome: list[Any] = []

        @prefect.flow(name=f"trainprint-{verb}", flow_run_name=_literal(run_name(settings)), persist_result=False)
        def job(settings: dict[str, Any]) -> Any:
            self._flow_runs.append(flow_run.id)
            try:
                outcome.append(result := chain())
            except TrainprintError as error:
                outcome.append(error)
                return Failed(message=str(error))
            passed, message = describe_outcome(result)
            return Completed(message=message) if passed else Failed(message=message)

        if verb == "run":
            from trainprint.verdicts import suites

            suites.get_ready(settings.expectations)
        with _connected(self._server):
            # A script's arguments may hold secrets.
            state = job(settings.model_dump(mode="json", exclude={"script"}), return_state=True)
            if not outcome:
                state.result()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def _wait_for_history(self, server: Server) -> None:
        """Task states travel as events, which a server that stops too soon would drop."""
        from prefect.client.orchestration import get_client
        from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        from trainprint.tasks.task import tasks_started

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


def run_name(settings: Settings) -> str:
    return f"{settings.name[:80]} on {settings.node}"


def describe_outcome(result: Check | Run) -> tuple[bool, str]:
    if isinstance(result, Check):
        return result.exit_code == 0, f"{result.verdict}: {result.reason}"
    return result.complete, f"recorded {result.run}" if result.complete else f"{result.status}: {result.error}"


def _literal(text: str) -> str:
    """Prefect formats a run's name with the flow's parameters."""
    return text.replace("{", "{{").replace("}", "}}")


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
