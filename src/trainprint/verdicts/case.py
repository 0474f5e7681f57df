"""Gathers the evidence on a run and its rerun from the store."""

from dataclasses import dataclass
from typing import Any

from trainprint.comparison.alignment import StoredTrace
from trainprint.comparison.runs import Comparison, compare_runs
from trainprint.core.errors import DamagedFileError
from trainprint.core.settings import BaselineSettings, CheckSettings, Expectations
from trainprint.store.baselines import Baselines, changes_between
from trainprint.store.records import Baseline, Run
from trainprint.store.store import Store
from trainprint.verdicts.replicas import Split, examine_split
from trainprint.verdicts.rules import Evidence, Observed, Standing
from trainprint.verdicts.speed import is_slow
from trainprint.verdicts.suites import RunOutcomes, passed, validate_run

# A change to any of these is one of what is trained, or of the hardware. check.allow_drift clears neither.
_NOT_SOFTWARE = ("data", "declared_data", "checkpoint", "script", "module", "arguments", "optimizer")
_HARDWARE = ("device_type", "device_model", "cpu_vendor", "other_ranks")


@dataclass(frozen=True)
class Policy:
    baseline: BaselineSettings
    check: CheckSettings
    expectations: Expectations


@dataclass(frozen=True)
class Examined:
    run: Run
    outcomes: RunOutcomes
    comparison: Comparison | None
    """With the baseline, where there is one."""
    observed: Observed


class Case:
    def __init__(self, store: Store, run: Run, rerun: Run | None, policy: Policy) -> None:
        self.store, self.policy = store, policy
        self.damage: DamagedFileError | None = None
        self.baselines: Baselines | None = None
        self.baseline: Baseline | None = None
        self.baseline_run: Run | None = None
        self.between_runs: Comparison | None = None
        try:
            self._open_baseline(run)
            self.first = self._examine(run)
            self.second = self._examine(rerun) if rerun else None
            self.between_runs = compare_runs(StoredTrace(store, run), StoredTrace(store, rerun)) if rerun else None
        except DamagedFileError as error:
            self.damage = error
            self.first, self.second = Examined(run, RunOutcomes([], [], []), None, Observed(run.complete)), None
        self.changes: dict[str, list[Any]] = (
            changes_between(self.baseline.platform, run.platform) if self.baseline else {}
        )

    @property
    def suspect(self) -> Examined:
        """The run that the verdict is about: the rerun, if it alone went wrong."""
        first, second = self.first, self.second
        if second is None or first.run.replica_split:
            return first
        if second.run.replica_split:
            return second
        if first.observed.miscomputed:
            return first
        return second if second.observed.miscomputed or (first.observed.equal and not second.observed.equal) else first

    @property
    def split(self) -> Split | None:
        """Where the suspect's replicas disagree."""
        run = self.suspect.run
        if run.replica_split is None:
            return None
        both_split = self.second is not None and self.first.run.replica_split and self.second.run.replica_split
        return examine_split(run, None if both_split else self.between_runs)

    def evidence(self, *, can_rerun: bool) -> Evidence:
        run, baseline = self.first.run, self.baseline
        return Evidence(
            baseline=self._standing(),
            run=self.first.observed,
            rerun=self.second.observed if self.second else None,
            runs_agree=self.between_runs is not None and self.between_runs.equal,
            can_rerun=can_rerun and not run.dry,
            strict=run.workload.get("determinism") == "strict",
            may_create_baseline=self.policy.baseline.missing == "create",
            fit_as_baseline=run.unfit_as_baseline is None,
            baseline_is_unconfirmed=baseline is not None and baseline.provisional and baseline.node != run.node,
            drift_is_allowed=self.policy.check.allow_drift and self.why_drift_stands() is None,
            replica_blame=self.split.blame if self.split else "one_host",
        )

    def why_drift_stands(self) -> str | None:
        """What keeps check.allow_drift from clearing this difference."""
        comparison, limit = self.first.comparison, self.policy.check.drift_rtol
        if comparison is None or not self.changes:
            return "no change of software is known that would explain it"
        if changed := [name for name in self.changes if name.partition(":")[0] in (*_NOT_SOFTWARE, *_HARDWARE)]:
            return f"it clears software alone, and {changed[0]} changed"
        if not comparison.inputs_equal or "input" not in StoredTrace(self.store, self.first.run).kinds:
            return "the inputs and initial weights are not known to be equal"
        if comparison.size is None or comparison.origin != "computation":
            return "the difference could not be sized"
        return (
            f"its size, {comparison.size:.2g}, is over check.drift_rtol={limit:g}" if comparison.size > limit else None
        )

    def _open_baseline(self, run: Run) -> None:
        self.store.verify_traces(run)
        self.baselines = Baselines.of(self.store, run.workload)
        self.baseline = self.baselines.nearest(run.platform)
        if self.baseline:
            self.baseline_run = self.store.run(self.baseline.run)
            if self.baseline_run.fingerprint != self.baseline.fingerprint:
                raise DamagedFileError(f"run {self.baseline.run} is not the one that was made the baseline")

    def _standing(self) -> Standing:
        if self.damage:
            return "damaged"
        if self.baseline is None:
            return "missing"
        if self.baseline.run == self.first.run.run:
            return "itself"
        return "other_platform" if self.changes else "same_platform"

    def _examine(self, run: Run) -> Examined:
        baseline = self.baseline_run
        outcomes = validate_run(run, baseline, self.policy.expectations)
        comparison = compare_runs(StoredTrace(self.store, baseline), StoredTrace(self.store, run)) if baseline else None
        observed = Observed(
            complete=run.complete,
            finite=passed(outcomes.finiteness),
            equal=outcomes.equal,
            miscomputed=comparison is not None and comparison.origin == "computation",
            stopped_short=run.dry or (baseline is not None and run.last_step < baseline.last_step),
            slow=baseline is not None and is_slow(run, baseline, self.policy.check.max_slowdown),
            meets_expectations=passed(outcomes.users),
            replicas_agree=run.replica_split is None,
        )
        return Examined(run, outcomes, comparison, observed)
