"""The first place where two traces part, and what it means in words."""

from dataclasses import dataclass
from typing import Any, Literal

from trainprint.comparison.alignment import StepPair, StoredTrace
from trainprint.digests.value import Digest, Location, locate
from trainprint.store.traces import read_generators

Origin = Literal["data", "initial_state", "generator", "structure", "unrecorded", "computation"]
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
class Divergence:
    step: int
    rank: int
    kind: str
    tensor: str
    index: list[int] | None
    """None unless the digests single out one element."""
    bit: int | None
    """From the element's least significant; None unless just one flipped."""
    host: str | None = None


@dataclass(frozen=True)
class Finding:
    divergence: Divergence
    origin: Origin
    words: str
    order: tuple[int, float, int, int]


def describe_first(pair: StepPair, expected: StoredTrace, actual: StoredTrace, rank: int) -> Finding:
    position = int(pair.differs.argmax())
    ours, theirs = pair.rows(position)
    row = theirs or ours
    assert row is not None
    location = locate(_digest(ours), _digest(theirs)) if ours and theirs else Location()
    host = actual.rank(rank)["host"]
    divergence = Divergence(pair.step, rank, row["kind"], row["tensor"], location.index, location.bit, host)
    origin, words = _cause(pair, divergence, ours, theirs, expected, actual)
    phase = _SERVER_PHASE if actual.rank(rank).get("role") == "server" else _PHASES.get(row["kind"], 0)
    return Finding(divergence, origin, words, (pair.step, phase, position, rank))


def format_divergence(divergence: Divergence, *, with_rank: bool = False) -> str:
    parts = [f"step {divergence.step}"]
    if with_rank:
        parts.append(f"rank {divergence.rank} on {divergence.host}")
    parts.append(f"{divergence.kind.replace('_', ' ')} '{divergence.tensor}'")
    if divergence.index:
        parts.append(f"element {divergence.index}")
    if divergence.bit is not None:
        parts.append(f"bit {divergence.bit}")
    return ", ".join(parts)


def _cause(
    pair: StepPair,
    divergence: Divergence,
    ours: dict[str, Any] | None,
    theirs: dict[str, Any] | None,
    expected: StoredTrace,
    actual: StoredTrace,
) -> tuple[Origin, str]:
    kind, name = divergence.kind, divergence.tensor
    if pair.step < max(expected.run.first_step, actual.run.first_step):
        words = f"the runs start from different state: '{name}' differs before the first step"
        # A built-in workload computes its initial weights, to the same bits everywhere. A script may load anything.
        return "initial_state" if "script" in actual.run.workload else "computation", words
    generators = _generators_that_differ(expected, actual, divergence)
    generator_words = f"weights agree, but the generator state does not ({generators})"
    if kind == "input" and ours and theirs:
        words = "the batch differs before the model sees it" if name != "target" else "the labels differ"
        return "data", words + (f"; {generator_words}" if generators else "")
    if generators:
        return "generator", f"{generator_words}: seed or restore it"
    if ours is None or theirs is None:
        return "structure", f"the runs take different paths: only the {'first' if ours else 'second'} has '{name}' here"
    if (ours["dtype"], ours["shape"]) != (theirs["dtype"], theirs["shape"]):
        shapes = [f"{row['dtype']}{row['shape']}" for row in (ours, theirs)]
        return "structure", f"'{name}' is {shapes[0]} in the first run, and {shapes[1]} in the second"
    if kind == "activation" and name.endswith(".collective") and "script" not in actual.run.workload:
        return "computation", "what every rank sent agrees, but what arrived does not: look at the links"
    if kind == "gradient" and actual.rank(divergence.rank).get("role") == "server":
        return "computation", "what the workers sent agrees, but what this server has does not: look at the links"
    if "script" in actual.run.workload and "input" not in expected.kinds & actual.kinds:
        return "unrecorded", f"'{name}' differs, and the inputs that may explain it were not recorded"
    if kind == "gradient" and "local_gradient" in pair.labels("kind"):
        return "computation", "local gradients agree and reduced ones differ: look at the collective and its links"
    if (actual.run.workload.get("every") or 1) > 1 or not actual.kinds >= {"input", "activation", "gradient", "weight"}:
        return "computation", f"'{name}' is the first recorded tensor that differs; the cause may lie in what was not"
    return "computation", _COMPUTED[kind].format(name=name)


def _generators_that_differ(expected: StoredTrace, actual: StoredTrace, divergence: Divergence) -> str:
    """Those that differ on both sides of the step. One that lies idle explains nothing."""
    ours, theirs = (
        read_generators(side.store, side.rank(divergence.rank)["rng"], divergence.step) for side in (expected, actual)
    )
    return ", ".join(
        name
        for name, one in ours.items()
        if (other := theirs.get(name))
        and (one.in_use or other.in_use)
        and None not in (one.before, other.before)
        and one.before != other.before
        and (one.after is None or one.after != other.after)
    )


def _digest(row: dict[str, Any]) -> Digest:
    return Digest(row["dtype"], tuple(row["shape"]), row["digest"])
