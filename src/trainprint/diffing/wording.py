"""Puts what `diff` found into words, and into the rows of its table."""

from trainprint.core.diff_result import TensorError
from trainprint.core.ladder import Rung
from trainprint.core.places import WHOLE_MODEL
from trainprint.core.text import counted
from trainprint.diffing.locating import Finding
from trainprint.diffing.measures import Measure, module_of
from trainprint.diffing.pairing import Pairing, Tensor
from trainprint.store.sketches import Sketches

SAME_START = "Give both sides one seed, or load the same weights in both."
COMPILED_MASKS = (
    "Compiled dropout draws other masks than eager dropout, so the two sides cannot be lined up. For this comparison, "
    "set torch._inductor.config.fallback_random = True, or set dropout to 0 on both sides."
)
FLAT_SHARDS = (
    "FullyShardedDataParallel flattens the weights, so they line up only with a side that is sharded in the same way. "
    "Use FSDP2 (fully_shard), or the same wrapping and number of ranks on both sides."
)
_OTHER_PADDING = "The two sides pad their samples to other lengths, so their activations cannot be compared."
_MAX_NAMES = 6
_SAME_SAMPLES = 0.01


def table_row(measure: Measure, rung: Rung, side: Sketches) -> TensorError:
    key, name = measure.key, measure.name or WHOLE_MODEL
    kind: str = key.kind
    if key.kind == "update":
        start = next(each for each in side.rows if not each.call and each.name == key.name)
        kind = start.kind
    elif key.kind == "input":
        kind, name = "input" if measure.sketches[1].is_outermost else "activation", f"{name}:{key.slot}"
    elif key.kind == "output":
        kind, name = "activation", f"{name}[{key.slot}]" if key.slot else name
    module = module_of(key) or WHOLE_MODEL
    return TensorError(key.step, kind, name, module, measure.error, measure.tolerance, rung, measure.sketches[1].source)


def unpaired_row(tensor: Tensor) -> TensorError:
    return TensorError(None, tensor.start.kind, tensor.start.name, module_of(tensor.start) or WHOLE_MODEL)


def describe(finding: Finding, first: TensorError) -> str:
    """Say where the two sides part, by how much, and what to look at."""
    measure, step = finding.measure, first.step
    size = f"by {measure.error:.1e}, where rounding explains {measure.tolerance:.1e}"
    size = size if measure.is_finite else "in that one side has NaN or infinity"
    source = f" ({finding.source})" if finding.source else ""
    if finding.stage == "data" and finding.is_padded_otherwise:
        return f"{_OTHER_PADDING} Pad both to one fixed length."
    if finding.stage == "data":
        how = "holds other samples"
        if measure.error < _SAME_SAMPLES:
            how = f"differs by {measure.error:.1e}, as if its samples were prepared in another way"
        return (
            f"The two sides were given other data at step {step}: the input '{first.tensor}' {how}. Feed both the same "
            "samples in each step. Their order, and how they are split, do not matter."
        )
    if finding.stage == "masks":
        return (
            f"The two sides draw other random numbers inside the model, such as dropout masks, from '{first.tensor}' "
            f"at step {step} on. Masks follow the seed and the way the batch is split over micro-batches and ranks. "
            "For this comparison, set dropout to 0 on both sides."
        )
    if finding.stage == "backward" and finding.factor is not None:
        return (
            f"At step {step}, every gradient is {finding.factor:.6g} times the other side's. Look at how the loss is "
            "scaled, averaged over micro-batches or ranks, and clipped."
        )
    if finding.stage == "backward" and 0 in (norms := [sketch.norm for sketch in measure.sketches]):
        return (
            f"At step {step}, '{first.tensor}'{source} gets no gradient on the {('first', 'second')[norms.index(0)]} "
            "side. Look for a frozen weight, a detached tensor, or a module that is skipped."
        )
    if finding.is_padded_otherwise:
        return (
            f"At step {step}, the {first.kind} '{first.tensor}' differs {size}. {_OTHER_PADDING} Look at how padding "
            "is masked, and at how the loss is averaged over tokens. To find the module, pad both to one fixed length."
        )
    if finding.stage == "backward":
        return (
            f"At step {step}, the gradient of '{first.tensor}'{source} is the first that differs, {size}. No module's "
            "output explains that: look at the loss, its labels and weights, and the backward pass above that module."
        )
    if finding.stage == "update":
        how = f"is {finding.factor:.6g} times the other side's" if finding.factor is not None else f"differs {size}"
        advice = "the code that updates it"
        if finding.is_trained:
            advice = "the optimizer, its learning rate and schedule, and its weight decay"
        return f"The gradients agree, but at step {step} the update of '{first.tensor}' {how}. Look at {advice}."
    when = f"In the evaluation at step {step}" if finding.stage == "evaluation" else f"At step {step}"
    if first.kind == "input":
        return f"{when}, the samples agree, but the model's input '{first.tensor}'{source} differs {size}."
    if measure.key.kind == "input":
        passed = f"what it passes to '{measure.name}'{source}"
        return f"{when}, '{first.module}' is the first module that is wrong: {passed} differs {size}."
    return f"{when}, '{first.module}'{source} is the first module whose output differs, {size}."


def unpaired_notes(pairing: Pairing, run_ids: list[str]) -> list[str]:
    return [
        f"{counted(len(tensors), 'tensor')} of run {run_id} could not be paired or compared: {listed(tensors)}."
        for tensors, run_id in zip(pairing.unpaired, run_ids, strict=True)
        if tensors
    ]


def listed(tensors: list[Tensor]) -> str:
    names = list(dict.fromkeys(f"'{tensor.start.name}'" for tensor in tensors))
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
