"""`compare`: whether two runs are the same bits, where they first part, and how the difference spread."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from trainprint.comparison.alignment import StepPair, StoredTrace, step_pairs
from trainprint.comparison.first_difference import Divergence, Finding, Origin, describe_first, format_divergence
from trainprint.store.baselines import changes_between, workload_changes
from trainprint.store.records import Run
from trainprint.store.store import Store

_SPREAD_STEPS_IN_FULL = 64
# A norm far below the largest of its kind is rounding noise, and is sized against this share of the largest.
_NORM_FLOOR = 0.01


@dataclass(frozen=True)
class Spread:
    step: int
    differing: int
    compared: int
    size: float | None
    """The largest relative difference of the loss or a norm; None where the step kept neither."""


@dataclass(frozen=True)
class Comparison:
    equal: bool
    reason: str
    changes: dict[str, list[Any]]
    """Each field of the platform or the workload that differs, as [the first run's, the second's]."""
    divergence: Divergence | None = None
    origin: Origin | None = None
    nonfinite: bool = False
    """Either run has NaN or infinity in its loss or weights. Identical NaNs are equal bits."""
    inputs_equal: bool = True
    """At every step, and the initial weights too."""
    size: float | None = None
    """The largest relative difference of a loss or a norm, over all steps."""
    spread: list[Spread] = field(default_factory=list)
    """From the first bad step on, on the rank where it began; thinned out in a long run."""
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def compare(a: str, b: str, *, store: str | os.PathLike[str] | None = None) -> Comparison:
    """Compares two stored runs, each given by its id, a prefix of one, `latest` or `NAME@latest`."""
    opened = Store(store)
    return compare_runs(StoredTrace(opened, opened.find_run(a)), StoredTrace(opened, opened.find_run(b)))


def compare_runs(expected: StoredTrace, actual: StoredTrace) -> Comparison:
    one, other = expected.run, actual.run
    for side in (expected, actual):
        side.store.verify_traces(side.run)
    facts: dict[str, Any] = {
        "changes": workload_changes(one.workload, other.workload) | changes_between(one.platform, other.platform),
        "nonfinite": one.nonfinite or other.nonfinite,
        "notes": list(dict.fromkeys([*one.notes, *other.notes])),
    }
    if facts["nonfinite"]:
        facts["notes"].append("There is NaN or infinity in the loss or the weights.")
    if one.fingerprint is not None and one.fingerprint == other.fingerprint:
        shortfall = _shortfall(one, other)
        return Comparison(shortfall is None, shortfall or "Every digest is equal.", **facts)

    ranks = sorted({entry["rank"] for entry in one.ranks} & {entry["rank"] for entry in other.ranks})
    walks = [_Walk(expected, actual, rank) for rank in ranks]
    if diverged := [walk for walk in walks if walk.finding]:
        origin = min(diverged, key=lambda walk: walk.finding.order if walk.finding else ())
        assert origin.finding is not None
        # Damage inside a collective shows on all its ranks at once, and no one host can be blamed for it.
        tied = [
            walk.finding for walk in diverged if walk.finding and walk.finding.order[:3] == origin.finding.order[:3]
        ]
        if len(hosts := dict.fromkeys(str(finding.divergence.host) for finding in tied)) > 1:
            origin.finding = replace(
                origin.finding, divergence=replace(origin.finding.divergence, host=",".join(hosts))
            )
            facts["notes"].append(f"It began on {len(hosts)} hosts at once, so it is not known which is at fault.")
        place = format_divergence(origin.finding.divergence, with_rank=(other.workload.get("ranks") or 1) > 1)
        return Comparison(
            equal=False,
            reason=f"First difference at {place}: {origin.finding.words}.",
            divergence=origin.finding.divergence,
            origin=origin.finding.origin,
            inputs_equal=all(walk.inputs_equal for walk in walks),
            size=max((walk.size for walk in walks if walk.size is not None), default=None),
            spread=origin.spread,
            **facts,
        )
    if shortfall := _shortfall(one, other):
        return Comparison(False, shortfall, **facts)
    if not walks or not all(walk.compared_steps for walk in walks):
        return Comparison(False, "The runs recorded no step in common, so nothing was compared.", **facts)
    first = max(one.first_step, other.first_step)
    return Comparison(True, f"Every digest that both recorded is equal, from step {first} to {one.last_step}.", **facts)


def _shortfall(one: Run, other: Run) -> str | None:
    """Why runs that agree as far as they go are still not equal."""
    for run in (one, other):
        if not run.complete:
            return f"No digest differs, but run {run.run} is {run.status} after step {run.last_step}: {run.error}."
    if one.last_step != other.last_step:
        return f"No digest differs, but one run ends at step {one.last_step} and the other at {other.last_step}."
    ranks = [[entry["rank"] for entry in run.ranks] for run in (one, other)]
    return None if ranks[0] == ranks[1] else f"One run has ranks {ranks[0]}, and the other {ranks[1]}."


class _Walk:
    """One rank's two traces, from start to end."""

    def __init__(self, expected: StoredTrace, actual: StoredTrace, rank: int) -> None:
        self.finding: Finding | None = None
        self.inputs_equal = True
        self.size: float | None = None
        self.spread: list[Spread] = []
        self.compared_steps = 0
        self._runs = (expected.run, actual.run)
        self._first_step = max(run.first_step for run in self._runs)
        if expected.rank(rank)["fingerprint"] == actual.rank(rank)["fingerprint"]:
            self.compared_steps = actual.run.last_step - self._first_step + 1
            return
        for pair in step_pairs(expected, actual, rank):
            self.compared_steps += pair.step >= self._first_step
            if self.finding is None and not pair.expected.equals(pair.actual) and pair.differs.any():
                self.finding = describe_first(pair, expected, actual, rank)
            if self.finding:
                self._follow(pair, pair.step - self.finding.divergence.step)

    def _follow(self, pair: StepPair, steps_since: int) -> None:
        kinds = pair.labels("kind")
        if pair.differs[(kinds == "input") | (pair.step < self._first_step)].any():
            self.inputs_equal = False
        size = max([*self._loss_difference(pair.step), *_norm_differences(pair, kinds)], default=None)
        if size is not None:
            self.size = max(size, self.size or 0)
        stride = max(1, self._runs[1].last_step // _SPREAD_STEPS_IN_FULL)
        if steps_since < _SPREAD_STEPS_IN_FULL or pair.step % stride == 0 or pair.step == self._runs[1].last_step:
            self.spread.append(Spread(pair.step, int(pair.differs.sum()), len(kinds), size))

    def _loss_difference(self, step: int) -> list[float]:
        if not all(run.first_step <= step <= run.last_step for run in self._runs):
            return []
        ours, theirs = (run.losses[step - run.first_step] for run in self._runs)
        return [] if ours is None or theirs is None else [_largest_relative(np.array([ours]), np.array([theirs]))]


def _norm_differences(pair: StepPair, kinds: np.ndarray) -> list[float]:
    if pair.actual["norm"].null_count == len(pair.actual):
        return []
    ours, theirs, kept = pair.norms()
    of_kinds = [kept & (kinds == kind) for kind in set(kinds[kept])]
    return [_largest_relative(ours[rows], theirs[rows]) for rows in of_kinds]


def _largest_relative(expected: np.ndarray, actual: np.ndarray) -> float:
    finite = np.isfinite(expected)
    if (finite != np.isfinite(actual)).any():
        return math.inf
    expected, actual = expected[finite], actual[finite]
    floor = max(np.abs(expected).max(initial=0) * _NORM_FLOOR, np.finfo(np.float32).tiny)
    return float((np.abs(actual - expected) / np.maximum(np.abs(expected), floor)).max(initial=0))
