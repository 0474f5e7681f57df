"""Finds the step of one run from which another resumed, and what its checkpoint lost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from trainprint.comparison.first_difference import generators_that_differ
from trainprint.comparison.step_settings import mismatches
from trainprint.comparison.trace import Trace
from trainprint.core.step_settings import LOSS_SCALE, OPTIMIZER
from trainprint.store.records import Run

_State = dict[tuple[str, str], bytes]
_STATE_KINDS = ("weight", "buffer", "optimizer")


@dataclass(frozen=True)
class Renumbered:
    """A trace whose steps have `offset` added to their numbers."""

    trace: Trace
    offset: int

    @cached_property
    def run(self) -> Run:
        run = self.trace.run
        return replace(run, first_step=run.first_step + self.offset, last_step=run.last_step + self.offset)

    def steps(self, rank: int) -> Iterator[tuple[int, pa.Table]]:
        return ((step + self.offset, self._renumbered(rows)) for step, rows in self.trace.steps(rank))

    def final_state(self, rank: int) -> pa.Table | None:
        rows = self.trace.final_state(rank)
        return None if rows is None else self._renumbered(rows)

    def generator_states(self, rank: int) -> pa.Table:
        return self._renumbered(self.trace.generator_states(rank))

    def step_settings(self, rank: int) -> pa.Table:
        return self._renumbered(self.trace.step_settings(rank))

    def verify(self) -> None:
        self.trace.verify()

    def _renumbered(self, rows: pa.Table) -> pa.Table:
        return rows.set_column(0, "step", pc.add(rows["step"], self.offset))


def resume_step(whole: Trace, resumed: Trace, rank: int) -> int | None:
    """Return the step after which `whole` had the weights that `resumed` starts from, if there is one."""
    start = _state_at(resumed, rank, resumed.run.first_step - 1)
    weights = {key: digest for key, digest in start.items() if key[0] == "weight"}
    state: _State = {}
    found: list[tuple[int, int]] = []
    for step, rows in whole.steps(rank) if weights else ():
        state |= _digests(rows, _STATE_KINDS)
        if weights.items() <= state.items() and step <= whole.run.last_step:
            found.append((len(start.items() & state.items()), step))
    # Steps that leave the weights alone, as at a rate of zero, are told apart by the rest of the state.
    best = max(found, key=lambda each: each[0], default=None)
    return None if best is None or best[1] < whole.run.first_step else best[1]


def what_was_lost(whole: Trace, resumed: Trace, rank: int) -> list[str]:
    """List what differs as the resumed run sets out, and the settings that part later on."""
    first_step, last_step = resumed.run.first_step, min(whole.run.last_step, resumed.run.last_step)
    saved, restored = _state_at(whole, rank, first_step - 1), _state_at(resumed, rank, first_step - 1)
    own_step, other_step = (_rows_at(trace, rank, first_step) for trace in (resumed, whole))
    lost = []
    if (first_step - 1) % whole.run.workload.every == 0:
        # An optimizer that starts anew has no state until its first step.
        for kind, noun in (("weight", "weights"), ("buffer", "buffers"), ("optimizer", "optimizer's state")):
            used = {*_digests(own_step, [kind]), *restored} if kind == "optimizer" else set(restored)
            names = [key[1] for key in saved if key[0] == kind and key in used and saved[key] != restored.get(key)]
            if names:
                lost.append(f"the {noun}, such as '{names[0]}'")
    for mismatch in mismatches(whole, resumed, rank, first_step, last_step):
        if mismatch.name == LOSS_SCALE:
            lost.append("the loss scale")
        elif mismatch.name.startswith(OPTIMIZER):
            lost.append("the learning rate's schedule" if mismatch.key == "lr" else f"the optimizer's {mismatch.key}")
    if generators := list(generators_that_differ(whole, resumed, rank, first_step)):
        lost.append(f"the state of the random generators ({', '.join(generators)})")
    batches = [_batch(rows) for rows in (own_step, other_step)]
    if all(batches) and batches[0] != batches[1]:
        lost.append("the position in the data")
    return list(dict.fromkeys(lost))


def _state_at(trace: Trace, rank: int, last_step: int) -> _State:
    state: _State = {}
    for step, rows in trace.steps(rank):
        if step > last_step:
            break
        state |= _digests(rows, _STATE_KINDS)
    return state


def _rows_at(trace: Trace, rank: int, wanted: int) -> pa.Table | None:
    step, rows = next((pair for pair in trace.steps(rank) if pair[0] >= wanted), (None, None))
    return rows if step == wanted else None


def _batch(rows: pa.Table | None) -> bytes | None:
    """Return the digest of a step's first input."""
    inputs = [] if rows is None else rows.filter(pc.equal(rows["kind"], "input"))["digest"][:1].to_pylist()
    return inputs[0] if inputs else None


def _digests(rows: pa.Table | None, kinds: tuple[str, ...] | list[str]) -> _State:
    if rows is None:
        return {}
    rows = rows.filter(pc.is_in(rows["kind"], pa.array(kinds)))
    keys = zip(rows["kind"].to_pylist(), rows["tensor"].to_pylist(), strict=True)
    return dict(zip(keys, rows["digest"].to_pylist(), strict=True))
