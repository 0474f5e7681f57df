"""`explain`: the first operator whose inputs agree and whose output does not."""

import math
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainprint.comparison.operators import Alignment, Suspect, describe_place, is_same_computation, unequal_conditions
from trainprint.comparison.runs import compare_lined_up, compare_stored
from trainprint.core.errors import EvidenceError, StoreError
from trainprint.core.operators import Distance, Operator
from trainprint.core.places import Divergence
from trainprint.diagnosis.replay import Replay, Replayer
from trainprint.digests.ulps import distance
from trainprint.store.baselines import Baselines
from trainprint.store.index import equals
from trainprint.store.operators import add_traced_step, read_traced_step
from trainprint.store.records import Run
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace

# Two replays of a race can agree by chance.
_TRIES = 3
_OUTSIDE_OPERATORS = ("data", "initial_state", "generator", "settings")


@dataclass(frozen=True)
class Explanation:
    reason: str
    run: str
    against: str | None
    """It is None where one run's NaN is explained."""
    divergence: Divergence | None = None
    found: bool = True
    """False where the replays left the cause open."""
    operator: Operator | None = None
    """None unless one was found at fault."""
    reproducer: str | None = None
    notes: list[str] = field(default_factory=list)


def default_counterpart(store: Store, run: Run) -> Run | None:
    """Return the baseline, or else the newest other run of the workload, preferring one that differs."""
    baseline = Baselines.of(store, run.workload).nearest(run.platform)
    if baseline and baseline.run != run.run:
        return store.run(baseline.run)
    runs = store.run_index("workload_key", "fingerprint").summaries([])
    alike = runs.filter(equals(runs["workload_key"], run.workload.key)).to_pylist()
    others = [row for row in alike if row["fingerprint"] and row["file"] != run.run]
    found = max(others, key=lambda row: (row["fingerprint"] != run.fingerprint, row["file"]), default=None)
    return store.run(found["file"]) if found else None


def is_about_nonfinite(store: Store, run: Run, against: Run | None, *, is_named: bool) -> bool:
    """Say whether the run's NaN is what needs explaining. Wrong bits on an unchanged platform come first."""
    if not run.nonfinite or against is None:
        return run.nonfinite
    comparison = compare_stored(store, against, run)
    is_miscomputed = comparison.origin == "computation" and not comparison.changes
    return comparison.divergence is None or not (is_named or is_miscomputed)


def explain(replayer: Replayer, run: Run, against: Run, output: Path) -> Explanation:
    comparison = compare_lined_up(StoredTrace(replayer.store, against), StoredTrace(replayer.store, run))
    result = Explanation(comparison.reason, run.run, against.run, comparison.divergence)
    if comparison.divergence is None:
        return replace(result, found=comparison.equal, reason=f"There is nothing to explain. {comparison.reason}")
    # A resumed run may have its own numbers for the steps.
    other_step, step = (comparison.divergence.step - offset for offset in comparison.offsets)
    rank = comparison.divergence.rank
    is_outside_steps = step < run.first_step or other_step < against.first_step
    if comparison.origin in _OUTSIDE_OPERATORS or is_outside_steps or run.fingerprint == against.fingerprint:
        return replace(result, reason=f"No operator is at fault. {comparison.reason}")
    saved = read_traced_step(replayer.store, against.run, other_step)
    expected = None if saved else replayer.replay(against, other_step)
    reference = (expected.operators if expected else saved or {}).get(rank, [])
    for _ in range(_TRIES if not run.workload.is_strict else 1):
        actual = replayer.replay(run, step, sample=bool(saved))
        alignment = Alignment(actual.operators.get(rank, []), reference)
        if suspect := alignment.first_suspect():
            break
    if not reference or not actual.operators.get(rank):
        raise EvidenceError(f"no operator was traced at step {step} on rank {rank}")
    notes = [note for note in (_replay_note(run, actual, step), _replay_note(against, expected, other_step)) if note]
    if comparison.resumed_from is not None:
        notes.append(comparison.reason)
    result = replace(result, notes=notes)
    if cause := alignment.why_not_at_fault(suspect) if suspect else alignment.other_operators(None):
        return replace(result, reason=f"No operator computed wrongly. {cause}")
    if suspect is None:
        return replace(result, found=False, reason=_no_suspect(comparison.divergence, against, actual, expected))
    other_side = None if saved else (against, other_step)
    difference = _keep_tensors(replayer, (run, step), other_side, rank, suspect, output)
    operator = replace(_describe(suspect), difference=difference or _sampled_difference(suspect))
    equal = "equal inputs"
    if "arguments" not in suspect.expected:
        equal = "equal input tensors"
        notes.append("An earlier release saved the other side's step without its scalars and flags.")
    if conditions := unequal_conditions(suspect):
        notes.append(f"The two sides differ in what chooses its kernel, and so its rounding: {', '.join(conditions)}.")
    elif saved and not (actual.differs_at or comparison.changes) and is_same_computation(suspect):
        notes.append(_keep_as_evidence(replayer.store, run, step, actual))
    reason = f"{describe_place(suspect.actual)} has {equal} and an output that differs"
    script = output / "reproduce.py"
    return replace(
        result,
        reason=f"{reason}{_format_size(operator.difference)}.",
        operator=operator,
        reproducer=str(script) if script.exists() else None,
    )


def _keep_as_evidence(store: Store, run: Run, step: int, replay: Replay) -> str:
    """Store the run's side of the step beside the good one, where a verdict finds both."""
    try:
        add_traced_step(store, run.run, step, replay.operators)
    except StoreError as error:
        return f"The traced step could not be stored as evidence: {error}"
    return (
        f"It is the same computation on the same platform. For a verdict that weighs this: trainprint check {run.run}"
    )


def _keep_tensors(
    replayer: Replayer,
    side: tuple[Run, int],
    against: tuple[Run, int] | None,
    rank: int,
    suspect: Suspect,
    output: Path,
) -> Distance | None:
    """Save the reproducer, and measure the difference on the whole output if both sides can be replayed."""
    name, dtype = f"output-{suspect.output}.bin", suspect.actual["outputs"][suspect.output]["dtype"]
    replayer.replay(*side, keep=(rank, suspect.position, output))
    actual = (output / name).read_bytes() if (output / name).exists() else None
    for path in output.glob("output-*.bin"):
        path.unlink()
    for _ in range(_TRIES if against and actual is not None else 0):
        assert against is not None and actual is not None
        with tempfile.TemporaryDirectory() as folder:
            replayer.replay(*against, keep=(rank, suspect.other_position, Path(folder)))
            found = distance(dtype, actual, Path(folder, name).read_bytes()) if Path(folder, name).exists() else None
        if found is None or found.differing:
            return found
    return None


def _sampled_difference(suspect: Suspect) -> Distance | None:
    actual, expected = (side["outputs"][suspect.output] for side in (suspect.actual, suspect.expected))
    if not (actual["sample"] and expected["sample"]):
        return None
    found = distance(actual["dtype"], bytes.fromhex(actual["sample"]), bytes.fromhex(expected["sample"]))
    return found and replace(found, sampled=found.compared < math.prod(actual["shape"]))


def _describe(suspect: Suspect) -> Operator:
    row, output = suspect.actual, suspect.actual["outputs"][suspect.output]
    return Operator(
        row["operator"], row["phase"], row["module"], row["source"], row["shapes"], output["shape"], output["dtype"]
    )


def _format_size(difference: Distance | None) -> str:
    if difference is None:
        return ""
    sampled = " sampled" if difference.sampled else ""
    elements = f"{difference.differing:,} of {difference.compared:,}{sampled} elements"
    return f": {elements}, by up to {difference.max_ulps:,} ulps"


def _replay_note(run: Run, replay: Replay | None, step: int) -> str | None:
    if replay is None or replay.differs_at is None:
        return None
    place = replay.differs_at.describe()
    if replay.differs_at.step < step:
        return f"The replay of {run.run} differs from that run even before the bad step, at {place}."
    return f"The replay of {run.run} does not repeat its trace, from {place}."


def _no_suspect(divergence: Divergence, against: Run, actual: Replay, expected: Replay | None) -> str:
    if expected and expected.differs_at and not actual.differs_at:
        return (
            f"This machine does not give the bits of {against.run}, so both replays agree. Where that run was made, "
            f"trace the step, and bring it over: trainprint explain {against.run} --save-step {divergence.step}"
        )
    if actual.differs_at:
        return (
            f"The fault did not come back: in the replay, every operator of step {divergence.step} agrees. It was at "
            f"{divergence.describe()}. To catch a rare fault, repeat the job: trainprint run duration=30m"
        )
    return (
        f"Every operator of step {divergence.step} agrees, and the difference is still there, at "
        f"{divergence.describe()}. It arose outside them: in memory, in a collective, or in an evaluation."
    )
