"""Chooses the steps to check, so that the guard's measured time stays within its budget."""

import math
import statistics
from collections import deque
from enum import StrEnum
from time import perf_counter

from trainprint.guarding.peers import Peers

# The first step warms up, and the second shows how long a step takes.
FIRST_CHECKED_STEP = 3
_AIM = 0.9
# A checked step may also hold an evaluation or a checkpoint, which is not the guard's time.
_MAX_HIDDEN_COST = 3
_MAX_STEPS_OF_WORK, _ALWAYS_ALLOWED_SECONDS = 50, 5


class Kind(StrEnum):
    REPLAY = "replay"
    """All three sensors run."""
    RECOMPUTATION = "recomputation"
    """Nothing is replayed, which makes the step several times cheaper."""


class Schedule:
    def __init__(self, budget: float, every: int | None, peers: Peers) -> None:
        self.budget, self._every, self._peers = budget, every, peers
        self.next_step, self.next_kind = every or FIRST_CHECKED_STEP, Kind.REPLAY
        self.idle_seconds = 0.0
        """What the guard has spent outside checked steps."""
        self._spent = dict.fromkeys(Kind, 0.0)
        self._last_cost = dict.fromkeys(Kind, 0.0)
        self._plain_steps: deque[float] = deque(maxlen=9)
        self._began: float | None = None
        self._step_began = self._step_ended = perf_counter()

    @property
    def step_seconds(self) -> float | None:
        return statistics.median_low(self._plain_steps) if self._plain_steps else None

    @property
    def allowed_seconds(self) -> float:
        """How long the guard may work on one step."""
        typical = None if self._every else self.step_seconds
        return math.inf if typical is None else _MAX_STEPS_OF_WORK * typical + _ALWAYS_ALLOWED_SECONDS

    @property
    def overhead(self) -> float | None:
        own = self._jobs_own_seconds
        return (self.idle_seconds + sum(self._spent.values())) / own if own > 0 else None

    @property
    def _jobs_own_seconds(self) -> float:
        if self._began is None:
            return 0
        return self._step_ended - self._began - self.idle_seconds - sum(self._spent.values())

    def training_begins(self) -> None:
        if self._began is None:
            self._began = self._step_began = perf_counter()

    def plain_step_ends(self) -> None:
        self._plain_steps.append(self._lap())

    def checked_step_ends(self, step: int, own_seconds: float, *, job_recomputes: bool) -> None:
        """`own_seconds` were spent in the guard's code. Cold caches and torch's calls into Python come on top."""
        seconds, typical = self._lap(), self.step_seconds
        excess = own_seconds if typical is None else seconds - typical
        cost = max(own_seconds, min(excess, _MAX_HIDDEN_COST * own_seconds))
        self._spent[self.next_kind] += cost
        self._last_cost[self.next_kind] = cost
        if self._every:
            self.next_step = step + self._every
            return
        # Ranks wait for each other, so checking different steps would multiply the cost by their number.
        next_step, kind = self._peers.agree(f"after/{step}", self._propose(step, job_recomputes)).split()
        self.next_step, self.next_kind = int(next_step), Kind(kind)

    def _propose(self, step: int, job_recomputes: bool) -> str:
        """Wait until the checks so far, and the next one too, fit into the budget."""
        kind = min(Kind, key=self._spent.__getitem__) if job_recomputes else Kind.REPLAY
        own, typical = max(self._jobs_own_seconds, 1e-9), max(self.step_seconds or 0, 1e-6)
        share = max(_AIM * self.budget - self.idle_seconds / own, self.budget / 2)
        missing_seconds = (sum(self._spent.values()) + self._last_cost[kind]) / share - own
        return f"{step + max(2, math.ceil(missing_seconds / typical))} {kind}"

    def _lap(self) -> float:
        began = self._step_began
        self._step_began = self._step_ended = perf_counter()
        return self._step_ended - began
