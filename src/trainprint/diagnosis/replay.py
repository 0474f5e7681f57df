"""Runs a stored run again up to one step, with every operator of that step digested."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprint.comparison.runs import compare_runs
from trainprint.core.errors import EvidenceError, UsageError
from trainprint.core.places import Divergence
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.launch.replays import replay_execution, replay_settings, train_and_store, why_not_replayable
from trainprint.store.operators import Operators, add_traced_step
from trainprint.store.records import Run
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace


@dataclass(frozen=True)
class Replay:
    run: Run
    operators: dict[int, Operators]
    """By rank."""
    differs_at: Divergence | None
    """Where it first parts from the run that it replays."""


@dataclass(frozen=True)
class Replayer:
    store: Store
    scratch: Store
    script: list[str] | None = None
    """In place of the stored command."""

    def measure(self, run: Run, step: int) -> Run:
        """Run again up to `step`, and count the non-finite values of every tensor."""
        settings = self._settings(run, step).model_copy(update={"check_frequency": 1, "every": 1, "kinds": None})
        announce(f"replaying {run.run} up to step {step}")
        with replay_execution(run, settings) as execution:
            again = train_and_store(execution, "replaying", data_from=self.store, into=self.scratch)
        if not (again.complete or again.nonfinite):
            raise EvidenceError(f"the replay of {run.run} did not reach step {step}: {again.error}")
        return again

    def replay(
        self,
        run: Run,
        step: int,
        *,
        sample: bool = False,
        keep: tuple[int, int, Path] | None = None,
        nonfinite: str | None = None,
        from_start: bool = False,
    ) -> Replay:
        """Run again up to `step`. `keep=(rank, position, folder)` saves that operator's tensors in the folder."""
        settings = self._settings(run, step)
        announce(f"replaying {run.run} up to step {step}")
        traced = {
            "step": step,
            "sample": sample,
            "keep": keep and keep[:2],
            "nonfinite": nonfinite,
            "from_start": from_start,
        }
        with replay_execution(run, settings, operators=traced) as execution:
            again = train_and_store(execution, "replaying", data_from=self.store, into=self.scratch)
            files = execution.folder.glob("operators-*.json")
            operators = {int(path.stem.partition("-")[2]): json.loads(path.read_text()) for path in files}
            if keep and (execution.folder / "kept").exists():
                shutil.copytree(execution.folder / "kept", keep[2], dirs_exist_ok=True)
        if not operators:
            raise EvidenceError(f"the replay of {run.run} did not reach step {step}: {again.error or 'it ended first'}")
        differs_at = compare_runs(StoredTrace(self.store, run), StoredTrace(self.scratch, again)).divergence
        return Replay(again, operators, differs_at)

    def save_step(self, run: Run, step: int) -> str:
        """Store the step's operators, for an `explain` on another machine or under other software."""
        if not run.first_step <= step <= run.last_step:
            raise UsageError(f"run {run.run} has steps {run.first_step} to {run.last_step}, and no step {step}")
        replay = self.replay(run, step, sample=True)
        if replay.differs_at:
            raise EvidenceError(
                f"the replay differs from run {run.run} at {replay.differs_at.describe()}, so it cannot stand "
                "for that run. Trace the step on the machine and software that made it."
            )
        return add_traced_step(self.store, run.run, step, replay.operators)

    def _settings(self, run: Run, step: int) -> Settings:
        if run.settings is None and not self.script:
            raise UsageError(f"run {run.run} was recorded inside its own loop: give its command after '--'")
        stored = run.settings or _as_script(run)
        if self.script:
            if stored["workload"]:
                raise UsageError(f"run {run.run} is of a built-in workload, and takes no command")
            stored = stored | {"script": self.script}
        elif why := why_not_replayable(self.store, run):
            raise UsageError(
                f"run {run.run} {why}. Give its command "
                "after '--', or trace the step where the run was made: trainprint explain RUN --save-step STEP"
            )
        fault = stored.get("fault") or {}
        changes = {
            "steps": step,
            "warmup": 0,
            "dry_run": False,
            "fault": fault if (fault.get("step") or 0) <= step else {},
        }
        return replay_settings(stored, changes)


def _as_script(run: Run) -> dict[str, Any]:
    recorded = {name: run.workload[name] for name in ("check_frequency", "every", "kinds", "first_step")}
    return {"workload": None, "name": run.name, "node": run.node, "determinism": "off", "threads": None, **recorded}
