"""`duration`: repeats a checked job, keeps the runs that differ, and sums all up in one verdict."""

import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from time import monotonic

from trainprint.comparison.runs import compare_runs
from trainprint.core.places import Divergence
from trainprint.core.probe_result import ProbeError
from trainprint.core.verdict import Next, Verdict, worst
from trainprint.datasets.cache import PreparedData
from trainprint.jobs.fault_rate import Counts
from trainprint.launch.execution import Execution
from trainprint.launch.repeats import repeats
from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import judge
from trainprint.verdicts.policy import Policy

# At most this many bad runs of each status are kept, so that crashes do not displace corrupt runs.
MAX_KEPT = 20
_REPEATABLE = (Verdict.MATCH, Verdict.BASELINED, Verdict.DRIFT, Verdict.SLOW, Verdict.UNMET)


class Soak:
    """Continues from `first`, the verdict on the job's first run. Its own verdict may be asked for at any time."""

    def __init__(self, store: Store, policy: Policy, first: Check) -> None:
        self._store, self._policy, self._worst = store, policy, first
        self._counts = Counts(stopped_early=True)
        self._kept: Counter[str] = Counter()
        self._runs: list[Run] = []
        self._healthy: list[Run] = []
        """The runs on this device that had the right bits."""
        self._reference: Run | None = None

    def _count_first_runs(self) -> None:
        store, first = self._store, self._worst
        self._runs = [store.run(run_id) for run_id in (first.run, first.rerun) if run_id]
        if first.verdict in _REPEATABLE or (first.verdict is Verdict.CORRUPT and _is_whole_probe(self._runs[0])):
            self._reference = self._runs[0]
        elif first.verdict is Verdict.CORRUPT and first.baseline and not first.changes:
            self._reference = store.run(first.baseline)
        else:
            return
        for run in self._runs:
            # Where these runs only agree with each other, the first of them was compared with nothing.
            is_compared = first.verdict in (Verdict.MATCH, Verdict.SLOW) or run.workload.is_probe
            is_uncompared = run is self._reference and not is_compared
            if is_uncompared or self._count(store, run):
                self._healthy.append(run)
            else:
                self._counts.kept.append(run.run)

    def run(self, first: Execution, data: PreparedData | None, progress: Callable[[int, int | None], None]) -> None:
        self._count_first_runs()
        duration, counts, began = first.settings.duration, self._counts, monotonic()
        if self._reference is None or duration is None:
            return

        def tick(*_: object) -> None:
            counts.seconds = monotonic() - began
            progress(int(counts.seconds), int(duration))

        with closing(repeats(first, self._runs[0].run)) as executions:
            while counts.seconds < duration:
                execution = next(executions)
                try:
                    execution.train(data, tick)
                except BaseException:
                    if execution.has_unstored_steps:
                        self._keep_if_differing(execution)
                    raise
                if not self._take(execution):
                    return
                tick()
        counts.stopped_early = False

    def verdict(self) -> Check:
        check, counts = self._worst, self._counts
        words = (
            counts.describe() if self._reference else "No soak followed: there is no good run to compare others with."
        )
        reason = f"{check.reason.removesuffix('.')}. {words}"
        if counts.stopped_early and check.exit_code == 0:
            reason = f"A soak that was cut short is not a pass. {words}"
            check = replace(check, verdict=Verdict.INCONCLUSIVE, next=Next.RETRY, exit_code=3)
        return replace(check, check=new_id(), checked=datetime.now(UTC), reason=reason, soak=counts.to_json())

    def _take(self, execution: Execution) -> bool:
        """Count one repeat, and keep it if it differs. Return False if the soak cannot go on."""
        with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
            run = execution.store(scratch := Store(folder))
            self._counts.training_seconds += sum(run.step_times_ms) / 1000
            # A script or a library that was replaced meanwhile is no fault of the device.
            changed = run.complete and self._runs[0].platform.changes_to(run.platform)
            if (run.device_fault and not _is_whole_probe(run)) or (
                changed and run.fingerprint != self._runs[0].fingerprint
            ):
                self._keep(execution, beside=[])
                return False
            if not self._count(scratch, run) and self._kept[run.status] < MAX_KEPT:
                self._keep(execution, beside=self._healthy)
        return True

    def _keep_if_differing(self, execution: Execution) -> None:
        """Keep a repeat that was interrupted, if it had gone wrong by then."""
        assert self._reference is not None
        with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
            run = execution.store(scratch := Store(folder))
            differs = compare_runs(StoredTrace(self._store, self._reference), StoredTrace(scratch, run)).divergence
        if run.device_fault or (differs and not run.workload.is_probe):
            self._take(execution)

    def _count(self, store: Store, run: Run) -> bool:
        """Count one run, and return whether it has the right bits."""
        reference, counts = self._reference, self._counts
        assert reference is not None
        place: ProbeError | Divergence | None
        if run.workload.is_probe:
            errors = run.probe.errors if run.probe else []
            is_right, place = run.complete and not errors, min(errors, key=lambda error: error.step, default=None)
        else:
            comparison = compare_runs(StoredTrace(self._store, reference), StoredTrace(store, run))
            is_right, place = comparison.equal, comparison.divergence
        if not run.complete:
            counts.unfinished += 1
        if run.complete or place:
            counts.runs += 1
            if not is_right:
                counts.differed += 1
            counts.steps += max(1, (place.step if place else run.last_step) - run.first_step + 1)
        return is_right

    def _keep(self, execution: Execution, beside: list[Run]) -> None:
        run = execution.store(self._store)
        self._kept[run.status] += 1
        self._counts.kept.append(run.run)
        check = judge(self._store, Attempt(run, beside), self._policy)
        assert check is not None
        self._worst = worst(sorted([self._worst, check], key=lambda each: each.drill))


def _is_whole_probe(run: Run) -> bool:
    """A device that only gave wrong answers can be soaked further, to find how often it does."""
    return run.complete and run.probe is not None and bool(run.probe.faults)
