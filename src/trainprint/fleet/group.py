"""One workload on one platform: from its runs to the vote, and to the move of the baseline that follows."""

import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from trainprint.comparison.alignment import StoredTrace
from trainprint.comparison.runs import Comparison, compare_runs
from trainprint.core.errors import DamagedFileError
from trainprint.fleet.voting import QUORUM, Ballot, Difference, Ruling, Standard, slowest_among, vote
from trainprint.store.baselines import Baselines, changes_between
from trainprint.store.history import moves
from trainprint.store.records import Baseline, Run, key_of
from trainprint.store.store import Store
from trainprint.verdicts.case import Case, Policy
from trainprint.verdicts.speed import timed_steps


class Group:
    def __init__(self, store: Store, runs: Sequence[Run], latest: set[str], policy: Policy, *, may_move: bool) -> None:
        """Every run has a fingerprint. Those in `latest` vote."""
        self.store, self.policy = store, policy
        self._members, self._latest = runs, latest
        self.runs = {run.run: run for run in runs}
        self.damage: DamagedFileError | None = None
        self.baseline: Baseline | None = None
        self._comparisons: dict[tuple[Any, ...], Comparison | DamagedFileError] = {}
        try:
            # If another writer moved the baseline meanwhile, the runs must be held to that one.
            while not self._vote(Baselines.of(store, runs[0].workload), may_move):
                pass
        except DamagedFileError as error:
            self.damage = error

    def ruling(self, run: Run) -> Ruling:
        if self.damage:
            return Ruling("inconclusive", "damaged")
        return self.tally.rulings.get(run.run) or Ruling("inconclusive", "outdated")

    def comparison(self, standard: str, run: Run) -> Comparison | DamagedFileError:
        """Made once for all the runs that have the same bits."""
        # The words name a rank's host only where there are several ranks.
        ranks = tuple((rank["trace"], rank["rng"], len(run.ranks) > 1 and rank["host"]) for rank in run.ranks)
        key = (standard, ranks, run.complete or run.run)
        if key not in self._comparisons:
            try:
                self._comparisons[key] = compare_runs(
                    StoredTrace(self.store, self.runs[standard]), StoredTrace(self.store, run)
                )
            except DamagedFileError as error:
                self._comparisons[key] = error
        return self._comparisons[key]

    @cached_property
    def changes(self) -> dict[str, list[Any]]:
        return changes_between(self.baseline.platform, self._members[0].platform) if self.baseline else {}

    @cached_property
    def why_drift_stands(self) -> str | None:
        """All of a group's drifting runs have the same bits."""
        run = next(run for run in self._members if self.ruling(run).verdict == "drift")
        return Case(self.store, run, None, self.policy).why_drift_stands()

    @cached_property
    def pace(self) -> tuple[float, float] | None:
        """The peers' typical step time and the slowest allowed, where there are enough peers."""
        peers = [run for run in self._members if run.run in self._latest and run.complete and run.step_times_ms]
        if self.policy.check.max_slowdown is None or len({run.node for run in peers}) < QUORUM:
            return None
        steps = [timed_steps(run) for run in peers]
        medians = [statistics.median(times) for times in steps]
        jitters = [
            statistics.median(abs(time - median) for time in times)
            for times, median in zip(steps, medians, strict=True)
        ]
        return statistics.median(medians), slowest_among(medians, jitters, self.policy.check.max_slowdown)

    def is_slow(self, run: Run) -> bool:
        """In three steps out of four, so that a burst of other work on the node decides nothing."""
        times = sorted(timed_steps(run))
        return self.pace is not None and bool(times) and times[len(times) // 4] > self.pace[1]

    def _vote(self, state: Baselines, may_move: bool) -> bool:
        platform = self._members[0].platform
        self.baseline = baseline = state.nearest(platform)
        standard, outdated = None, set()
        if baseline:
            run = self.runs[baseline.run] = self.store.run(baseline.run)
            if run.fingerprint != baseline.fingerprint:
                raise DamagedFileError(f"run {baseline.run} is not the one that was made the baseline")
            self.store.verify_traces(run)
            is_own = not changes_between(baseline.platform, platform)
            standard = Standard(run.run, run.node, baseline.fingerprint, baseline.provisional, is_own)
            outdated = self._outdated(state, baseline) if is_own else set()
        self.tally = vote(
            [self._ballot(run) for run in self._members if run.run not in outdated],
            standard,
            self._differs,
            strict=self._members[0].workload.get("determinism") == "strict",
            may_create_baseline=self.policy.baseline.missing == "create",
        )
        action, majority = self.tally.move, self.tally.majority
        if not (may_move and action and majority):
            return True
        run = self.runs[baseline.run if baseline else majority.run]
        self.store.verify_traces(run)
        why = f"{len(self.tally.votes[majority.fingerprint])} of {self.tally.voters} nodes agree"
        return state.move(run, platform, action=action, provisional=False, reason=why) is not None

    def _outdated(self, state: Baselines, baseline: Baseline) -> set[str]:
        """Runs that equal what was the baseline when they were made. A promotion must not make them corrupt."""
        unlike = [run for run in self._members if run.fingerprint != baseline.fingerprint]
        if not unlike or state.number < 2:
            return set()
        history = moves(self.store, key_of(baseline.workload), [])
        former = {move.fingerprint for move in history if not changes_between(move.platform, baseline.platform)}
        moved = max([baseline.moved, *(move.moved for move in history if move.action == "rollback")])
        return {run.run for run in unlike if run.fingerprint in former and run.started < moved}

    def _ballot(self, run: Run) -> Ballot:
        assert run.fingerprint is not None
        is_fit = run.unfit_as_baseline is None
        return Ballot(
            run.run, run.node, run.fingerprint, run.run in self._latest, run.complete, not run.nonfinite, is_fit
        )

    def _differs(self, standard: str, run_id: str) -> Difference:
        comparison = self.comparison(standard, self.runs[run_id])
        if isinstance(comparison, DamagedFileError):
            return "unreadable"
        return "none" if comparison.origin is None else "computation" if comparison.origin == "computation" else "other"
