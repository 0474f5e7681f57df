"""The runs of one workload on one platform, with what they share: the baseline, the vote and the pace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from trainprint.comparison.runs import Comparison, compare_stored
from trainprint.core.diff_result import Diff
from trainprint.core.errors import DamagedFileError
from trainprint.core.platform import Changes
from trainprint.core.verdict import Next
from trainprint.store.baselines import Baselines, all_baselines
from trainprint.store.diffs import diffs_folder, stored_diff
from trainprint.store.history import moves
from trainprint.store.listing import readable
from trainprint.store.lost_baselines import require_newest_move
from trainprint.store.records import Baseline, Run
from trainprint.store.sketches import is_calibrated
from trainprint.store.store import Store
from trainprint.verdicts.policy import Policy
from trainprint.verdicts.speed import Pace, pace_of
from trainprint.verdicts.state import FaultsOf
from trainprint.verdicts.vote import QUORUM, Ballot, Incumbent, Reference, Relation, Trust, Vote, count_votes

_MAX_ROWS_WITH_TENSORS = 32


@dataclass(frozen=True)
class Attempt:
    """A run and its reruns, which get one verdict together."""

    run: Run
    reruns: Sequence[Run] = ()
    is_latest: bool = True
    """No later attempt was made on its device."""
    can_rerun: bool = False

    @property
    def runs(self) -> list[Run]:
        return [self.run, *self.reruns]


@dataclass(frozen=True)
class Group:
    store: Store
    policy: Policy
    attempts: Sequence[Attempt]
    faults_of: FaultsOf
    baselines: Baselines | None = None
    """The state of the workload's baselines when the group was read. It is None if that is damaged."""
    baseline: Baseline | None = None
    baseline_run: Run | None = None
    damage: DamagedFileError | None = None
    superseded: frozenset[str] = frozenset()
    """The runs that equal what was the baseline when they were made."""
    _comparisons: dict[Any, Comparison] = field(default_factory=dict)
    _ballots: dict[str, list[Ballot]] = field(default_factory=dict)
    _diffs: dict[str, Diff | None] = field(default_factory=dict)

    @cached_property
    def runs(self) -> dict[str, Run]:
        members = [run for attempt in self.attempts for run in attempt.runs]
        return {run.run: run for run in (*members, self.baseline_run) if run}

    @cached_property
    def changes(self) -> Changes:
        """How the group's platform differs from the baseline's."""
        return self.baseline.platform.changes_to(self.attempts[0].run.platform) if self.baseline else {}

    @cached_property
    def vote(self) -> Vote:
        incumbent = None
        if self.baseline and (run := self.baseline_run):
            incumbent = Incumbent(run.run, run.lead_node, self._bits(run), self.baseline.provisional, not self.changes)
        current = (attempt for attempt in self.attempts if attempt.run.run not in self.superseded)
        return count_votes([ballot for attempt in current for ballot in self.ballots(attempt)], incumbent)

    @cached_property
    def timed_peers(self) -> list[Run]:
        return [each.run for each in self.attempts if each.is_latest and each.run.complete and each.run.step_times_ms]

    @cached_property
    def pace(self) -> Pace | None:
        """The pace of the peers if there are enough of them, or else that of a baseline that ran on like hardware."""
        limit, baseline = self.policy.check.max_slowdown, self.baseline_run
        if limit is None:
            return None
        if len({run.lead_node for run in self.timed_peers}) >= QUORUM:
            return pace_of(self.timed_peers, limit, "its peers")
        if baseline and baseline.step_times_ms and baseline.platform.has_hardware_of(self.attempts[0].run.platform):
            return pace_of([baseline], self.policy.max_slowdown_without_peers or limit, "the baseline")
        return None

    @cached_property
    def nearest_workload(self) -> Baseline | None:
        """A baseline of the same model or script with the fewest other settings."""
        run = self.attempts[0].run
        related = [known for known in all_baselines(self.store)[0] if _is_related(known, run)]
        return min(related, key=lambda known: len(known.workload.changes_to(run.workload)), default=None)

    @cached_property
    def baseline_is_known_to_repeat(self) -> bool:
        """A second run has given the baseline's bits. That a person promoted it does not show this."""
        baseline, run = self.baseline, self.baseline_run
        if baseline is None or run is None:
            return False
        if baseline.action in ("confirm", "inherit") or (baseline.action == "create" and not baseline.provisional):
            return True
        others = (each for each in self.runs.values() if each.run != run.run)
        return any(each.fingerprint == run.fingerprint for each in chain(others, self.store.reruns_of(run)))

    def diff_of(self, reference: Run, run: Run) -> Diff | None:
        """Return what `diff` said of the run's bits, or None if the reference is not calibrated and nobody asked."""
        key = diffs_folder(reference, run)
        if key in self._diffs:
            known = self._diffs[key]
            # In a large fleet, only the first node's row lists every tensor.
            return replace(known, tensors=[]) if known and len(self.attempts) > _MAX_ROWS_WITH_TENSORS else known
        diff = stored_diff(self.store, reference, run)
        if not is_calibrated(self.store, reference.run):
            diff = diff if diff and diff.result != "inconclusive" else None
        elif diff is None:
            command = f"trainprint diff {reference.run} {run.run}"
            diff = Diff("inconclusive", f"No node has found out yet. Where the job can run: {command}")
        self._diffs[key] = diff
        return diff

    def built_in_fails_on(self, run: Run) -> bool:
        """Say whether the run's device has an open fault that no user's setting can have caused."""
        faults = self.faults_of(run.lead_node)
        on_device = [
            run_id
            for run_id, check in faults.items()
            if check.next is Next.DRAIN and check.device.key == run.device.key
        ]
        return any(run.device_fault or not run.is_users_code for run in readable(self.store.run, on_device, []))

    def ballots(self, attempt: Attempt) -> list[Ballot]:
        """A rerun whose platform has changed, as after an edit to the script, says nothing about this platform."""
        first = attempt.run
        if first.run in self._ballots:
            return self._ballots[first.run]
        self._ballots[first.run] = [
            Ballot(
                run.run,
                first.lead_node,
                self._bits(run),
                is_latest=attempt.is_latest and run is first,
                is_complete=run.complete and not run.dry and not run.device_fault,
                is_fit_as_baseline=run.unfit_as_baseline is None,
                is_rerun=run is not first,
            )
            for run in attempt.runs
            if run is first or not first.platform.changes_to(run.platform)
        ]
        return self._ballots[first.run]

    def reference_for(self, attempt: Attempt) -> Reference:
        if self.baseline and attempt.run.run in self.superseded:
            return Reference(Relation.SAME_PLATFORM, Trust.SUPERSEDED, self.baseline.run)
        return self.vote.reference_for(self.ballots(attempt))

    def compare(self, expected: Run, actual: Run) -> Comparison:
        """Compare once for all the runs that have the same traces. A healthy fleet has only one set of them."""
        # The words name a host only where there are several ranks, and a run's id only where it did not finish.
        ranks = [replace(actual.ranks[0], host="")] if len(actual.ranks) == 1 else actual.ranks
        key = (expected.run, *ranks) if actual.complete else (expected.run, actual.run)
        if key not in self._comparisons:
            self._comparisons[key] = compare_stored(self.store, expected, actual)
        comparison = self._comparisons[key]
        if place := comparison.divergence:
            return replace(comparison, divergence=replace(place, host=actual.rank(place.rank).host))
        return comparison

    def _bits(self, run: Run) -> str:
        identity = _identity(run)
        return self._equivalents.get(identity, identity)

    @cached_property
    def _equivalents(self) -> dict[str, str]:
        """Map a script's runs to a usual run that they equal despite other hashes, as when an evaluation moved."""
        if not self.attempts[0].run.workload.is_script:
            return {}
        finished = [run for run in self.runs.values() if run.complete]
        examples = {_identity(run): run for run in finished}
        by_count = [identity for identity, _ in Counter(map(_identity, finished)).most_common()]
        usual = [self.baseline_run] if self.baseline_run else []
        equivalents = {}
        for identity in by_count:
            run = examples[identity]
            if same := next((each for each in usual if self._is_equal(each, run)), None):
                equivalents[identity] = _identity(same)
            elif len(usual) < QUORUM:
                usual.append(run)
        return equivalents

    def _is_equal(self, expected: Run, actual: Run) -> bool:
        """A damaged run is reported when it is examined, and must not keep the others from voting."""
        try:
            return self.compare(expected, actual).equal
        except DamagedFileError:
            return False


def _identity(run: Run) -> str:
    return " ".join([run.fingerprint or "", *(rank.final_state or "" for rank in run.ranks)])


def read_group(store: Store, attempts: Sequence[Attempt], policy: Policy, faults_of: FaultsOf) -> Group:
    """Read the baseline that the attempts are compared with."""
    first = attempts[0].run
    if first.workload.needs_no_baseline:
        return Group(store, policy, attempts, faults_of)
    try:
        baselines = Baselines.of(store, first.workload)
        require_newest_move(store, baselines.key, baselines.number)
        if (baseline := baselines.nearest(first.platform)) is None:
            return Group(store, policy, attempts, faults_of, baselines)
        run = store.run(baseline.run)
        if run.fingerprint != baseline.fingerprint:
            raise DamagedFileError(f"run {baseline.run} is not the one that was made the baseline")
    except DamagedFileError as error:
        return Group(store, policy, attempts, faults_of, damage=error)
    superseded = _superseded(baselines, baseline, [attempt.run for attempt in attempts])
    return Group(store, policy, attempts, faults_of, baselines, baseline, run, superseded=superseded)


def _is_related(known: Baseline, run: Run) -> bool:
    if known.workload.key == run.workload.key:
        return False
    if run.workload.is_script and "script" in run.platform and known.platform.get("script") == run.platform["script"]:
        return True
    return all(known.workload.get(name) == run.workload.get(name) for name in ("model", "script"))


def _superseded(baselines: Baselines, baseline: Baseline, runs: Sequence[Run]) -> frozenset[str]:
    """Find the runs that matched an earlier baseline. Promoting another run must not make them corrupt."""
    unlike = [run for run in runs if run.fingerprint != baseline.fingerprint]
    if not unlike or baselines.number < 2 or baseline.platform.changes_to(runs[0].platform):
        return frozenset()
    history = moves(baselines.store, baselines.key, [])
    former = {move.fingerprint for move in history if not move.platform.changes_to(baseline.platform)}
    moved = max([baseline.moved, *(move.moved for move in history if move.action == "rollback")])
    return frozenset(run.run for run in unlike if run.fingerprint in former and run.started < moved)
