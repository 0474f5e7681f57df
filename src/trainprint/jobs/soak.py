"""`duration`: repeats a checked job, keeps the runs that differ, and sums all up in one verdict."""

import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from time import monotonic

from trainprint.comparison.alignment import StoredTrace
from trainprint.comparison.runs import compare_runs
from trainprint.core.settings import Settings
from trainprint.datasets.cache import PreparedData
from trainprint.jobs.fault_rate import Counts
from trainprint.launch.execution import Execution
from trainprint.launch.repeats import repeats
from trainprint.store.baselines import changes_between
from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.verdicts.case import Policy
from trainprint.verdicts.judge import judge
from trainprint.verdicts.rules import VERDICTS, exit_code, next_action

# Of each status, so that many crashes cannot crowd out a run with wrong bits.
MAX_KEPT = 20
_REPEATABLE = ("match", "baselined", "drift", "slow", "unmet")


class Soak:
    """Goes on from `first`, the verdict on the job's first run. `verdict` may be asked for at any time."""

    def __init__(self, store: Store, settings: Settings, policy: Policy, first: Check) -> None:
        self._store, self._settings, self._policy = store, settings, policy
        self._worst = first
        self._counts = Counts(stopped_early=True)
        self._kept: Counter[str] = Counter()
        self._runs = [store.run(run_id) for run_id in (first.run, first.rerun) if run_id]
        self._reference: Run | None = None
        if first.verdict in _REPEATABLE:
            self._reference = self._runs[0]
        elif first.verdict == "corrupt" and first.baseline and not first.changes:
            self._reference = store.run(first.baseline)
        for run in self._runs if self._reference else ():
            # Where these runs only agree with each other, the first of them was held to nothing.
            if (run is not self._reference or first.verdict in ("match", "slow")) and not self._count(store, run):
                self._counts.kept.append(run.run)

    def run(self, data: PreparedData | None, progress: Callable[[int, int | None], None]) -> None:
        duration, counts, began = self._settings.duration, self._counts, monotonic()
        if self._reference is None or duration is None:
            return

        def tick(*_: object) -> None:
            counts.seconds = monotonic() - began
            progress(int(counts.seconds), int(duration))

        with closing(repeats(self._settings, self._runs[0].run)) as executions:
            while counts.seconds < duration:
                execution = next(executions)
                execution.train(data, tick)
                if not self._take(execution):
                    return
                tick()
        counts.stopped_early = False

    def verdict(self) -> Check:
        check, counts = self._worst, self._counts
        words = counts.describe() if self._reference else "No soak followed: there are no right bits to hold runs to."
        reason = f"{check.reason.removesuffix('.')}. {words}"
        if counts.stopped_early and check.exit_code == 0:
            verdict, reason = "inconclusive", f"A soak that is cut short is no pass. {words}"
            check = replace(check, verdict=verdict, next=next_action(verdict), exit_code=exit_code(verdict))
        return replace(check, check=new_id(), checked=datetime.now(UTC), reason=reason, soak=counts.to_json())

    def _take(self, execution: Execution) -> bool:
        """False where the soak cannot go on."""
        with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
            run = execution.store(scratch := Store(folder))
            self._counts.training_seconds += sum(run.step_times_ms) / 1000
            # A script or a library that was replaced meanwhile is no fault of the device.
            changed = run.complete and changes_between(self._runs[0].platform, run.platform)
            if changed and run.fingerprint != self._runs[0].fingerprint:
                self._keep(execution, beside=None)
                return False
            if not self._count(scratch, run) and self._kept[run.status] < MAX_KEPT:
                self._keep(execution, beside=self._reference)
        return True

    def _count(self, store: Store, run: Run) -> bool:
        """True for a run with the right bits."""
        reference, counts = self._reference, self._counts
        assert reference is not None
        comparison = compare_runs(StoredTrace(self._store, reference), StoredTrace(store, run))
        place = comparison.divergence
        counts.unfinished += not run.complete
        if run.complete or place:
            counts.runs += 1
            counts.differed += not comparison.equal
            counts.steps += max(1, (place.step if place else run.last_step) - run.first_step + 1)
        return comparison.equal

    def _keep(self, execution: Execution, beside: Run | None) -> None:
        run = execution.store(self._store)
        self._kept[run.status] += 1
        self._counts.kept.append(run.run)
        check = judge(self._store, run, self._policy, rerun=beside, can_rerun=False)
        assert check is not None
        self._worst = min(self._worst, check, key=lambda each: (each.exit_code == 0, VERDICTS.index(each.verdict)))
