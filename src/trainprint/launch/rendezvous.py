"""Lets commands on hosts that share only the store find each other and pass files.

Task 0 posts a call. The other tasks answer every call that they see, each with a random mark, and join the call whose
roster lists their mark. So the files that a killed job left behind mislead nobody. All files are removed at the end.
"""

import contextlib
import hashlib
import json
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainprint.core.errors import EvidenceError, StoreError, UsageError
from trainprint.core.files import atomic_write
from trainprint.store.files import Files

_HEARTBEAT_SECONDS = 10
_SILENCE_SECONDS = 120
_CLOSING_SECONDS = 10


class Rendezvous:
    def __init__(self, files: Files, name: str, task: int, size: int) -> None:
        self.task, self.size = task, size
        self.poll_seconds = 0.1 + size / 500
        """It grows with the number of tasks, since they all poll the same store."""
        self.nodes: list[str] = []
        """The name that verdicts use for each task's host, once all have joined."""
        self._files = files
        self._folder = f"meetings/{hashlib.sha256(f'{name} {size}'.encode()).hexdigest()[:24]}"
        self._call = ""
        self._is_over = threading.Event()
        self._heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._last_heard: tuple[set[str], float] = (set(), time.monotonic())

    def open(self, workload: str, seconds: float, node: str = "") -> list[str]:
        """Wait for every task, and return their hosts. All must have been given the same `workload`."""
        own = {"mark": secrets.token_hex(8), "host": socket.gethostname(), "node": node, "workload": workload}
        roster = self._join(own, seconds) if self.task else self._gather_tasks(own, seconds)
        if others := [task for task, each in enumerate(roster) if each["workload"] != roster[0]["workload"]]:
            raise UsageError(f"task {others[0]} was given other settings than task 0. All must run the same command.")
        self.nodes = [each["node"] for each in roster]
        return [each["host"] for each in roster]

    def close(self, *, cleanly: bool) -> None:
        """Leave. With `cleanly`, wait for task 0 to finish first: a launcher ends all tasks when one fails."""
        if not self._call:
            return
        seconds = _CLOSING_SECONDS if cleanly else 0
        with contextlib.suppress(EvidenceError):
            if self.task:
                while cleanly and "end" not in self.listen():
                    time.sleep(self.poll_seconds)
                self.post(f"bye-{self.task}")
                self.wait_until(lambda names: "end" not in names, seconds)
                return
            self._is_over.set()
            self._heartbeat.join()
            self.post("end")
            self.wait_until(lambda names: len(self.tasks_gone(names)) == self.size - 1, max(seconds, 2))
            self.discard(sorted(self.names(), key=lambda name: name == "end"))

    def post(self, name: str, content: Any = None) -> None:
        self.put(name, json.dumps(content).encode())

    def put(self, name: str, content: bytes | Path) -> None:
        try:
            self._files.create(self._path(name), content)
        except StoreError:
            # The rendezvous before this one may just have removed the folder.
            self._files.create(self._path(name), content)

    def read(self, name: str) -> Any:
        with self._files.open(self._path(name)) as file:
            return json.load(file)

    def fetch(self, name: str, target: Path) -> None:
        with atomic_write(target) as draft, self._files.open(self._path(name)) as source, draft.open("wb") as copy:
            shutil.copyfileobj(source, copy)

    def names(self) -> set[str]:
        prefix = f"{self._call}."
        return {name.removeprefix(prefix) for name in self._files.names(self._folder) if name.startswith(prefix)}

    def listen(self) -> set[str]:
        """Return the names of the posted files. Raise if task 0 has left, or has sent no heartbeat for too long."""
        names = self.names()
        if (beats := {name for name in names if name.startswith("beat-")}) != self._last_heard[0]:
            self._last_heard = beats, time.monotonic()
        if "call" not in names or time.monotonic() > self._last_heard[1] + _SILENCE_SECONDS:
            raise EvidenceError("task 0, which stores the run and gives the verdict, has gone")
        return names

    def discard(self, names: list[str]) -> None:
        for name in names:
            self._files.delete(self._path(name))

    def tasks_gone(self, names: set[str]) -> list[int]:
        return [task for task in range(1, self.size) if f"bye-{task}" in names]

    def wait_until(self, holds: Callable[[set[str]], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not holds(self.names()):
            if time.monotonic() > deadline:
                return False
            time.sleep(self.poll_seconds)
        return True

    def _gather_tasks(self, own: dict[str, str], seconds: float) -> list[dict[str, str]]:
        self._call = own["mark"]
        self._heartbeat.start()
        self.post("call")
        hellos = [f"hello-{task}" for task in range(1, self.size)]
        if not self.wait_until(lambda names: names.issuperset(hellos), seconds):
            missing = (task for task, name in enumerate(hellos, 1) if name not in self.names())
            raise self._absence_error(next(missing, 1), seconds)
        roster = [own, *map(self.read, hellos)]
        self.post("roster", roster)
        for name in self._files.names(self._folder):
            if not name.startswith(self._call):
                self._files.delete(f"{self._folder}/{name}")
        return roster

    def _join(self, own: dict[str, str], seconds: float) -> list[dict[str, str]]:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            names = self._files.names(self._folder)
            for call in (name.removesuffix(".call") for name in names if name.endswith(".call")):
                self._call = call
                if f"{call}.roster" not in names:
                    self.post(f"hello-{self.task}", own)
                    continue
                with contextlib.suppress(FileNotFoundError):
                    roster: list[dict[str, str]] = self.read("roster")
                    if roster[self.task] == own:
                        self._last_heard = (set(), time.monotonic())
                        return roster
            self._call = ""
            time.sleep(self.poll_seconds)
        raise self._absence_error(0, seconds)

    def _absence_error(self, task: int, seconds: float) -> EvidenceError:
        return EvidenceError(
            f"task {task} of {self.size} did not join within {seconds:g} s (timeout). Every task must run the same "
            f"command, with a store that all of them share; here it is '{self._files.location}'."
        )

    def _send_heartbeats(self) -> None:
        count = 0
        while not self._is_over.wait(_HEARTBEAT_SECONDS):
            count += 1
            with contextlib.suppress(StoreError):
                self.post(f"beat-{count}")
                self.discard([f"beat-{count - 1}"])

    def _path(self, name: str) -> str:
        return f"{self._folder}/{self._call}.{name}"
