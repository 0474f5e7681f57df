"""Joins several commands into one job: the tasks of an allocation, or hosts that were given one rendezvous address.

Task 0 is the leader, and does all that a single command would. The other tasks follow its instructions: each time that
it trains they run their ranks and send it what those wrote, and at the end they report its outcome as their own.
"""

import atexit
import signal
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

from trainprint.core.allocation import find_allocation
from trainprint.core.errors import EvidenceError, TrainprintError, UsageError
from trainprint.core.job_dir import ADDRESS, ANSWER, CAUSE, EXIT, ROLL_CALL, STOP
from trainprint.core.plan import Plan
from trainprint.core.settings import CheckpointSettings, Settings
from trainprint.core.workload_spec import key_of
from trainprint.launch.launchers import launch_share
from trainprint.launch.processes import Ending, Launch
from trainprint.launch.rendezvous import Rendezvous
from trainprint.launch.scratch import scratch_folder
from trainprint.store.records import Check, Run
from trainprint.store.store import Store
from trainprint.training.job import DATA_FILE, JOB_FILE, Job

Result = TypeVar("Result", Check, Run)
_TO_FOLLOWERS = (DATA_FILE, JOB_FILE, ADDRESS, ROLL_CALL, STOP)
_STATUS_FILES = (CAUSE, EXIT, ANSWER)
_RESULT_FILES = (*_STATUS_FILES, ".spool", ".summary", ".log")
_MIN_JOINING_SECONDS = 60
_HANDOVER_SECONDS = 60


def multi_node_position(settings: Settings) -> tuple[str, int, int] | None:
    """Return the job's name, this command's task number and the number of tasks, or None for a command on its own."""
    engine = settings.engine
    if engine.rendezvous:
        return engine.rendezvous, engine.node_rank, engine.nodes
    if engine.name == "single" or (allocation := find_allocation()) is None:
        return None
    if allocation.size != engine.ranks:
        raise UsageError(
            f"{allocation.launcher} started {allocation.size} tasks, and the job has {engine.ranks} ranks. Each task "
            "is one rank: make the two equal."
        )
    return allocation.name, allocation.task, allocation.size


class MultiNodeJob:
    """This command's part in a multi-node job. It is a context manager, and lasts for a whole sweep."""

    def __init__(self, settings: Settings, store: Store, position: tuple[str, int, int]) -> None:
        self._settings, self._store = settings, store
        self._rendezvous = Rendezvous(store.files, *position)
        self._instructions = 0
        self.leads = self._rendezvous.task == 0
        self.is_silent = not self.leads and not settings.engine.rendezvous
        """Whether to print nothing, because the launcher merges this task's output with the leader's."""

    def __enter__(self) -> Self:
        seconds = max(self._settings.timeout, _MIN_JOINING_SECONDS)
        try:
            self._hosts = self._rendezvous.open(key_of(self._settings.identity()), seconds, self._settings.node)
        except BaseException as error:
            self._rendezvous.close(cleanly=isinstance(error, UsageError))
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # All tasks now exit with the same status. The launcher would terminate the slower ones as the first exits.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        self._rendezvous.close(cleanly=kind is None or issubclass(kind, TrainprintError))

    def share(self, settings: Settings, job: Callable[[], Result]) -> Result:
        """Call `job` on the leader alone, and return its result or raise its error on every task."""
        if not self.leads:
            return self._follow(settings)  # type: ignore[return-value]
        try:
            result = job()
        except TrainprintError as error:
            self._instruct({"error": str(error), "is_usage": isinstance(error, UsageError)})
            raise
        self._instruct({"check": result.check} if isinstance(result, Check) else {"run": result.run})
        return result

    def launch(self, settings: Settings, plan: Plan) -> "_Leader":
        number = self._instruct({"plan": asdict(plan), "saves": settings.checkpoint.dir is not None})
        return _Leader(self._launch_own(settings, plan), _Relay(self._rendezvous, number, Path(plan.folder)))

    def nodes_of_ranks(self, settings: Settings) -> list[str]:
        each = settings.engine.ranks // self._rendezvous.size
        return [node for node in self._rendezvous.nodes for _ in range(each)]

    def _launch_own(self, settings: Settings, plan: Plan) -> Launch:
        each = settings.engine.ranks // self._rendezvous.size
        hosts = [host for host in self._hosts for _ in range(each)]
        first = self._rendezvous.task * each
        return launch_share(settings, plan, range(first, first + each), hosts)

    def _instruct(self, instruction: dict[str, Any]) -> int:
        self._instructions += 1
        self._rendezvous.post(f"order-{self._instructions}", instruction)
        return self._instructions

    def _follow(self, settings: Settings) -> Check | Run:
        while True:
            self._instructions += 1
            while (name := f"order-{self._instructions}") not in (names := self._rendezvous.listen()):
                if "end" in names:
                    raise EvidenceError("task 0 ended before it had an outcome")
                time.sleep(self._rendezvous.poll_seconds)
            instruction = self._rendezvous.read(name)
            if "error" in instruction:
                raise (UsageError if instruction["is_usage"] else EvidenceError)(instruction["error"])
            if "check" in instruction:
                return self._store.check(instruction["check"])
            if "run" in instruction:
                return self._store.run(instruction["run"])
            unsaved = {} if instruction["saves"] else {"checkpoint": CheckpointSettings()}
            with scratch_folder() as folder:
                plan = Plan(**instruction["plan"] | {"folder": str(folder)})
                try:
                    self._train(settings.model_copy(update=unsaved), plan)
                except BaseException:
                    # The leader waits for a task's steps only until that task says that it has left.
                    self._rendezvous.post(f"bye-{self._rendezvous.task}")
                    raise

    def _train(self, settings: Settings, plan: Plan) -> None:
        rendezvous, folder = self._rendezvous, Path(plan.folder)
        relay = _Relay(rendezvous, self._instructions, folder)
        plan.save()
        launch = self._launch_own(settings, plan)
        try:
            while not (folder / STOP).exists() and "end" not in (names := rendezvous.listen()):
                for name in relay.unseen(names, _TO_FOLLOWERS):
                    if name == JOB_FILE:
                        # Settings name code to run, so they come from this task's own command and not the store.
                        Job(settings=settings, data_hash=relay.read(name)["data_hash"]).release(folder)
                    else:
                        relay.fetch(name)
                relay.send(_STATUS_FILES)
                if (ending := launch.wait(0)) and ending.error:
                    raise EvidenceError(f"this task's {launch.name} {ending.error}")
                time.sleep(rendezvous.poll_seconds)
        finally:
            launch.stop()
            relay.send(_RESULT_FILES, skip=launch.log)
            rendezvous.post(relay.receipt(rendezvous.task))


class _Relay:
    """Copies files of one execution between a task's own folder and the store."""

    def __init__(self, rendezvous: Rendezvous, number: int, folder: Path) -> None:
        self.rendezvous, self.prefix, self._folder = rendezvous, f"{number}.", folder
        self._passed: set[str] = set()

    def send(self, endings: tuple[str, ...], skip: str = "") -> None:
        for name in self._new([path.name for path in self._folder.iterdir() if path.name != skip], endings):
            self.rendezvous.put(self.prefix + name, self._folder / name)

    def unseen(self, names: set[str], endings: tuple[str, ...]) -> list[str]:
        return self._new([name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)], endings)

    def fetch(self, name: str) -> None:
        self.rendezvous.fetch(self.prefix + name, self._folder / name)

    def read(self, name: str) -> Any:
        return self.rendezvous.read(self.prefix + name)

    def receipt(self, task: int) -> str:
        return f"{self.prefix}sent-{task}"

    def _new(self, names: list[str], endings: tuple[str, ...]) -> list[str]:
        """Return the names that were not returned before, in the order of their `endings`."""
        fresh = [name for name in names if name not in self._passed and not name.startswith(".")]
        chosen = [name for ending in endings for name in fresh if name.endswith(ending)]
        self._passed.update(chosen)
        return chosen


class _Leader:
    """The launcher of a multi-node job: the leader's own ranks, and the relay to all others."""

    name, is_queued = "a task", False

    def __init__(self, own: Launch, relay: _Relay) -> None:
        self._own, self._relay = own, relay

    def wait(self, seconds: float) -> Ending | None:
        relay = self._relay
        time.sleep(max(seconds, relay.rendezvous.poll_seconds))
        relay.send(_TO_FOLLOWERS)
        names = relay.rendezvous.names()
        for name in relay.unseen(names, _STATUS_FILES):
            relay.fetch(name)
        if gone := relay.rendezvous.tasks_gone(names):
            return Ending("crashed", f"(number {gone[0]}) left")
        ending = self._own.wait(0)
        return ending if ending and ending.error else None

    def stop(self) -> None:
        relay, rendezvous = self._relay, self._relay.rendezvous
        try:
            relay.send((STOP,))
        finally:
            self._own.stop()

        def all_sent(names: set[str]) -> bool:
            return all(relay.receipt(task) in names or f"bye-{task}" in names for task in range(1, rendezvous.size))

        rendezvous.wait_until(all_sent, _HANDOVER_SECONDS)
        names = rendezvous.names()
        for name in relay.unseen(names, (".spool", ".summary", ".log")):
            relay.fetch(name)
        rendezvous.discard([name for name in names if name.startswith(relay.prefix) and not name.endswith(STOP)])
