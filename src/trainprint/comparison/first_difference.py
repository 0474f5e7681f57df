"""Describes the first place at which two traces differ, and what kind of cause that points to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainprint.comparison.alignment import StepPair
from trainprint.comparison.batches import how_batches_differ
from trainprint.comparison.step_settings import setting_that_explains
from trainprint.comparison.trace import Trace
from trainprint.core.places import Divergence, Flip
from trainprint.core.plan import UNSEEN_ACTIVATION_NOTES
from trainprint.digests.value import Digest, Location, classify_flip, locate
from trainprint.store.records import Run

Row = dict[str, Any]
Origin = Literal["data", "initial_state", "generator", "settings", "structure", "unrecorded", "computation"]
"""Only `computation` means that equal inputs gave unequal bits."""
# A collective passes one rank's damage to all, so across ranks the earlier phase of a step is where it began.
_PHASES = {"local_gradient": 1, "gradient": 2, "weight": 3, "buffer": 3, "optimizer": 3}
# A parameter server works after its workers' gradients, and before they hold the new weights.
_SERVER_PHASE = 2.5
_COMPUTED = {
    "activation": "the inputs and weights agree, but the output of '{name}' does not",
    "loss": "every activation agrees, but the loss does not: look at the labels, or at how the loss is computed",
    "local_gradient": "the forward pass agrees, but this rank's own gradient of '{name}' does not",
    "gradient": "the forward pass agrees, but the gradient of '{name}' does not",
    "weight": "the gradients agree, but the updated '{name}' does not: look at the optimizer and its learning rate",
    "buffer": "the weights agree, but the buffer '{name}' does not",
    "optimizer": "the weights agree, but the optimizer's state '{name}' does not",
}


@dataclass(frozen=True)
class FirstDifference:
    """The first difference on one rank."""

    divergence: Divergence
    origin: Origin
    explanation: str
    moment: tuple[int, float, int]
    """The step, the phase within it and the row. It orders the differences of several ranks."""
    flip: Flip | None


def first_difference(pair: StepPair, expected: Trace, actual: Trace, rank: int) -> FirstDifference:
    """Describe the first row of `pair` that differs."""
    position = int(pair.differs.argmax())
    left, right = pair.rows(position)
    row = right or left
    assert row is not None
    location = locate(row_digest(left), row_digest(right)) if left and right else Location()
    process = actual.run.rank(rank)
    divergence = Divergence(pair.step, rank, row["kind"], row["tensor"], location.index, location.bit, process.host)
    phase = _SERVER_PHASE if process.role == "server" else _PHASES.get(row["kind"], 0)
    flip = classify_flip(row_digest(row), location)
    cause = _cause_outside_arithmetic(divergence, flip, left, right, expected, actual)
    origin, explanation = cause or _cause_in_arithmetic(divergence, pair, expected.run, actual.run)
    return FirstDifference(divergence, origin, explanation, (pair.step, phase, position), flip)


def final_difference(pair: StepPair, expected: Trace, actual: Trace, rank: int) -> FirstDifference:
    """Describe a difference in the state at the end. What changed that state was not recorded, and may be anything."""
    found = first_difference(pair, expected, actual, rank)
    explanation = (
        f"every training step agrees, but '{found.divergence.tensor}' differs when the training ends. It changed after "
        "the last step, or belongs to a model that no optimizer trains, such as an EMA copy"
    )
    return replace(
        found, origin="unrecorded", explanation=explanation, moment=(pair.step + 1, math.inf, found.moment[2])
    )


def row_digest(row: Row) -> Digest:
    return Digest(row["dtype"], tuple(row["shape"]), row["digest"])


def _cause_outside_arithmetic(
    divergence: Divergence, flip: Flip | None, left: Row | None, right: Row | None, expected: Trace, actual: Trace
) -> tuple[Origin, str] | None:
    name = divergence.tensor
    if divergence.step < max(expected.run.first_step, actual.run.first_step):
        words = f"the runs start from different state: '{name}' differs before the first step"
        # A built-in workload computes its initial weights, to the same bits everywhere. A script may load anything.
        return "initial_state" if actual.run.workload.is_script else "computation", words
    generators = ", ".join(generators_that_differ(expected, actual, divergence.rank, divergence.step))
    generator_words = f"weights agree, but the generator state does not ({generators})"
    if divergence.kind == "input" and left and right:
        words = "the labels differ" if name == "target" else "the batch differs before the model sees it"
        if relation := how_batches_differ(expected, actual, divergence):
            words = f"{words}: {relation}"
        return "data", f"{words}; {generator_words}" if generators else words
    # A setting moves many elements, so it must not excuse a single flipped bit.
    if flip is not Flip.CLEAR and (setting := setting_that_explains(expected, actual, divergence)):
        return "settings", setting
    if generators:
        return "generator", f"{generator_words}: seed or restore it"
    if left is None or right is None:
        return "structure", f"the runs take different paths: only the {'first' if left else 'second'} has '{name}' here"
    if (left["dtype"], left["shape"]) != (right["dtype"], right["shape"]):
        shapes = [f"{row['dtype']}{row['shape']}" for row in (left, right)]
        return "structure", f"'{name}' is {shapes[0]} in the first run, and {shapes[1]} in the second"
    return None


def _cause_in_arithmetic(divergence: Divergence, pair: StepPair, expected: Run, actual: Run) -> tuple[Origin, str]:
    kind, name, workload = divergence.kind, divergence.tensor, actual.workload
    if kind == "activation" and name.endswith(".collective") and not workload.is_script:
        return "computation", "what every rank sent agrees, but what arrived does not: look at the links"
    if kind == "gradient" and actual.rank(divergence.rank).role == "server":
        return "computation", "what the workers sent agrees, but what this server has does not: look at the links"
    if workload.is_script and "input" not in expected.workload.kinds & workload.kinds:
        return "unrecorded", f"'{name}' differs, and the inputs that may explain it were not recorded"
    if kind == "gradient" and "local_gradient" in pair.labels("kind"):
        return "computation", "local gradients agree and reduced ones differ: look at the collective and its links"
    is_compiled = not UNSEEN_ACTIVATION_NOTES.isdisjoint((*expected.notes, *actual.notes))
    if is_compiled or workload.every > 1 or not workload.kinds >= {"input", "activation", "gradient", "weight"}:
        return "computation", f"'{name}' is the first recorded tensor that differs; the cause may lie in what was not"
    return "computation", _COMPUTED[kind].format(name=name)


class _GeneratorState(NamedTuple):
    before: str | None
    after: str | None
    is_used: bool


def generators_that_differ(expected: Trace, actual: Trace, rank: int, step: int) -> Iterator[str]:
    """Yield those that differ both before and after the step. One that is never drawn from explains nothing."""
    left, right = (_states_around(each.generator_states(rank), step) for each in (expected, actual))
    for name, one in left.items():
        other = right.get(name)
        if other is None or None in (one.before, other.before) or not (one.is_used or other.is_used):
            continue
        if one.before != other.before and (one.after is None or one.after != other.after):
            yield name


def _states_around(table: pa.Table, step: int) -> dict[str, _GeneratorState]:
    states = {}
    for name in table["generator"].unique().to_pylist():
        own = table.filter(pc.equal(table["generator"], name))
        steps, digests = own["step"].to_numpy(), own["digest"]
        earlier, at = np.flatnonzero(steps < step), np.flatnonzero(steps == step)
        before, after = (digests[int(rows[-1])].as_py() if len(rows) else None for rows in (earlier, at))
        states[name] = _GeneratorState(before, after, is_used=len(digests.unique()) > 1)
    return states
