"""Several commands that are one job: the tasks of an allocation, or hosts that meet by rendezvous.

The first task leads: it runs the chain, as a lone command would. The others only run their ranks each time that it
trains, send it what those wrote, and take its outcome as their own.
"""

import atexit
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

from trainprint.core.allocation import find_allocation
from trainprint.core.errors import EvidenceError, TrainprintError, UsageError
from trainprint.core.job_dir import ADDRESS, ANSWER, EXIT, ROLL_CALL, STOP
from trainprint.core.plan import Plan
from trainprint.core.settings import CheckpointSettings, Settings
from trainprint.core.workload_spec import key_of
from trainprint.launch.launchers import launch_share
from trainprint.launch.processes import Ending, Launch
from trainprint.launch.rendezvous import Rendezvous
from trainprint.store.records import Check, Run
from trainprint.store.store import Store
from trainprint.training.job import DATA_FILE, JOB_FILE, Job

Result = TypeVar("Result", Check, Run)
_TO_FOLLOWERS = (DATA_FILE, JOB_FILE, ADDRESS, ROLL_CALL, STOP)
_NEWS = (EXIT, ANSWER)
_EVIDENCE = (*_NEWS, ".spool", ".summary", ".log")
_MIN_JOINING_SECONDS = 60
_HANDOVER_SECONDS = 60


def multi_node_position(settings: Settings) -> tuple[str, int, int] | None:
    """The job's name, this command's number in it and its size. None for a command on its own."""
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
    """A context manager, which lasts for all the jobs of a sweep."""

    def __init__(self, settings: Settings, store: Store, place: tuple[str, int, int]) -> None:
        self._settings, self._store = settings, store
        self._rendezvous = Rendezvous(store.files, *place)
        self._orders = 0
        self.leads = self._rendezvous.task == 0
        self.is_silent = not self.leads and not settings.engine.rendezvous
        """Its output goes where the leader's does."""

    def __enter__(self) -> Self:
        seconds = max(self._settings.timeout, _MIN_JOINING_SECONDS)
        try:
            self._hosts = self._rendezvous.open(key_of(self._settings.identity()), seconds)
        except BaseException as error:
            self._rendezvous.close(in_order=isinstance(error, UsageError))
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # All leave now with the same status, and the launcher would cut the slower ones short.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        self._rendezvous.close(in_order=kind is None or issubclass(kind, TrainprintError))

    def share(self, settings: Settings, job: Callable[[], Result]) -> Result:
        """Only the leader calls `job`. Every task returns, or raises, what that did."""
        if not self.leads:
            return self._follow(settings)  # type: ignore[return-value]
        try:
            result = job()
        except TrainprintError as error:
            self._order({"error": str(error), "is_usage": isinstance(error, UsageError)})
            raise
        self._order({"check": result.check} if isinstance(result, Check) else {"run": result.run})
        return result

    def launch(self, settings: Settings, plan: Plan) -> "_Leader":
        number = self._order({"plan": asdict(plan), "saves": settings.checkpoint.dir is not None})
        return _Leader(self._launch_own(settings, plan), _Relay(self._rendezvous, number, Path(plan.folder)))

    def _launch_own(self, settings: Settings, plan: Plan) -> Launch:
        each = settings.engine.ranks // self._rendezvous.size
        hosts = [host for host in self._hosts for _ in range(each)]
        return launch_share(
            settings, plan, range(self._rendezvous.task * each, (self._rendezvous.task + 1) * each), hosts
        )

    def _order(self, order: dict[str, Any]) -> int:
        self._orders += 1
        self._rendezvous.post(f"order-{self._orders}", order)
        return self._orders

    def _follow(self, settings: Settings) -> Check | Run:
        while True:
            self._orders += 1
            while (name := f"order-{self._orders}") not in (names := self._rendezvous.listen()):
                if "end" in names:
                    raise EvidenceError("task 0 ended before it had an outcome")
                time.sleep(self._rendezvous.pause)
            order = self._rendezvous.read(name)
            if "error" in order:
                raise (UsageError if order["is_usage"] else EvidenceError)(order["error"])
            if "plan" not in order:
                return self._store.check(order["check"]) if "check" in order else self._store.run(order["run"])
            unsaved = {} if order["saves"] else {"checkpoint": CheckpointSettings()}
            with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
                self._train(settings.model_copy(update=unsaved), Plan(**order["plan"] | {"folder": folder}))

    def _train(self, settings: Settings, plan: Plan) -> None:
        rendezvous, folder = self._rendezvous, Path(plan.folder)
        relay = _Relay(rendezvous, self._orders, folder)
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
                relay.send(_NEWS)
                if (ending := launch.wait(0)) and ending.error:
                    raise EvidenceError(f"this task's {launch.name} {ending.error}")
                time.sleep(rendezvous.pause)
        except BaseException:
            rendezvous.post(f"bye-{rendezvous.task}")
            raise
        finally:
            launch.stop()
            relay.send(_EVIDENCE, skip=launch.log)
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
        """In the order of `endings`; each name is given once."""
        fresh = [name for name in names if name not in self._passed and not name.startswith(".")]
        chosen = [name for ending in endings for name in fresh if name.endswith(ending)]
        self._passed.update(chosen)
        return chosen


class _Leader:
    """The launcher of a multi-node job: the leader's own ranks, and the relay to all others."""

    is_queued = False

    def __init__(self, own: Launch, relay: _Relay) -> None:
        self.name = "a task"
        self._own, self._relay = own, relay

    def wait(self, seconds: float) -> Ending | None:
        relay = self._relay
        time.sleep(max(seconds, relay.rendezvous.pause))
        relay.send(_TO_FOLLOWERS)
        names = relay.rendezvous.names()
        for name in relay.unseen(names, _NEWS):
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
