"""`trainprint.guard`: the guard inside the user's own training loop."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from trainprint.core.errors import UsageError
from trainprint.core.guard_plan import DEFAULT_BUDGET, GuardPlan
from trainprint.core.node_names import local_node_name, require_node_name
from trainprint.core.progress import announce
from trainprint.guarding.guard import Guard
from trainprint.ingest.side_process import start_side_process
from trainprint.recording import Models, Optimizers, listed_training
from trainprint.store.store import Store

_VERDICTS = "trainprint.tasks.guarding"
_PATIENCE_SECONDS = 120


def guard(
    model: Models,
    optimizer: Optimizers = None,
    *,
    budget: float = DEFAULT_BUDGET,
    every: int | None = None,
    on_fault: str | Callable[[Exception], object] = "report",
    name: str = "guard",
    store: str | os.PathLike[str] | None = None,
    node: str | None = None,
) -> "Guarded":
    """Catch corruption in the training inside a `with` block. This imposes nothing and changes no bit.

    `budget` is the share of time that the guard may add. `every` checks each Nth step instead, whatever that costs.
    `on_fault` is "report", "stop", or a function that is given each confirmed fault as an exception.
    """
    models, optimizers = listed_training(model, optimizer)
    callback = on_fault if callable(on_fault) else None
    action = "report" if callback else str(on_fault)
    node = require_node_name(node or local_node_name())
    plan = GuardPlan(str(name), node, budget, every, action, list(sys.argv))
    return Guarded(plan, store, models, optimizers, callback)


class Guarded:
    """What `trainprint.guard` returns."""

    def __init__(
        self,
        plan: GuardPlan,
        store: str | os.PathLike[str] | None,
        models: list[tuple[str | None, nn.Module]],
        optimizers: list[Optimizer],
        callback: Callable[[Exception], object] | None,
    ) -> None:
        self._plan, self._models, self._callback, self._has_optimizer = plan, models, callback, bool(optimizers)
        self._store = store
        self._guard: Guard | None = None
        self._storing: list[subprocess.Popen[bytes]] = []
        self._process_id: int | None = None
        self.result: dict[str, Any] | None = None
        """Once the block has ended, the JSON that `trainprint guard --json` prints."""

    def __enter__(self) -> Self:
        if self._process_id is not None:
            raise UsageError("a guard serves one block: call trainprint.guard again")
        self._process_id = os.getpid()
        try:
            self._start()
        except Exception as error:
            self._give_up(f"{type(error).__name__}: {error}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._guard is None:
            return
        self._guard.close()
        if os.getpid() == self._process_id:
            try:
                self._conclude()
            except Exception as error:
                self._give_up(f"Its verdict could not be made. {type(error).__name__}: {error}")
            shutil.rmtree(self._plan.folder, ignore_errors=True)

    def _start(self) -> None:
        (store := Store(self._store)).files.require_writable()
        self._plan = replace(self._plan, store=store.location, folder=tempfile.mkdtemp(prefix="trainprint-guard-"))
        self._plan.save()
        self._guard = guard = Guard(self._plan, on_alarm=self._store_alarms, on_fault=self._callback)
        for label, model in self._models:
            guard.reporter.models.adopt(model, label)
        self._models, guard.has_optimizer = [], self._has_optimizer
        guard.install()
        guard.step_begins()

    def _store_alarms(self) -> None:
        self._storing.append(start_side_process(_VERDICTS, self._plan.folder))

    def _conclude(self) -> None:
        final = start_side_process(_VERDICTS, self._plan.folder, "final")
        try:
            self.result = result = json.loads(final.communicate(timeout=_PATIENCE_SECONDS)[0])
        finally:
            for process in (final, *self._storing):
                with process:
                    process.kill()
        announce(" ".join([f"the guard's verdict is {result['verdict'].upper()}.", result["reason"], *result["notes"]]))

    def _give_up(self, why: str) -> None:
        announce(reason := f"the guard is off, and the job goes on. {why}")
        alarm = self._guard.reporter.result.alarm if self._guard else None
        self.result = dict.fromkeys(("operator", "last_clean_step", "coverage", "overhead"))
        self.result |= (
            {"verdict": alarm.verdict, "reason": alarm.reason}
            if alarm
            else {"verdict": "inconclusive", "reason": reason}
        )
