"""`explain` on one run: the operator that made the first NaN or infinity, and what was special in its input."""

import math
from dataclasses import replace
from typing import Any

from trainprint.comparison.operators import Row, describe_place
from trainprint.core.operators import Operator
from trainprint.core.places import FirstNonfinite, describe_first_nonfinite, step_of_nonfinite_loss
from trainprint.core.text import counted
from trainprint.diagnosis.explain import Explanation
from trainprint.diagnosis.replay import Replay, Replayer
from trainprint.store.records import Run

# For each operator, the position of the input that must not be zero. The last of its tensors is -1.
_ZERO_AT = {
    **dict.fromkeys(("div", "addcdiv", "remainder", "fmod", "floor_divide", "xlogy"), -1),
    **dict.fromkeys(("reciprocal", "rsqrt", "log", "log2", "log10", "pow", "logit", "lgamma", "digamma"), 0),
}
_LOWEST = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "pow", "logit"), 0),
    **dict.fromkeys(("log1p", "acos", "asin", "atanh", "erfinv"), -1),
    "acosh": 1,
}
_HIGHEST = dict.fromkeys(("acos", "asin", "atanh", "erfinv", "logit"), 1)
# The square of a value beyond this power of its dtype's limit overflows.
_LARGE = 0.5


def explain_nonfinite(replayer: Replayer, run: Run) -> Explanation:
    result = Explanation("", run.run, None, found=False)
    if (place := _exact_place(replayer, run)) is None:
        reason = "The replay stayed finite in every step. The NaN or infinity came after the last, or does not repeat."
        return replace(result, reason=reason)
    if place.step < run.first_step:
        cause = next((each for each in run.findings or () if each.code == "uninitialised"), None)
        why = f"{cause.reason} {cause.advice}" if cause else "Look at the initialisation, or at the checkpoint."
        first = describe_first_nonfinite(place, run.workload.ranks)
        return replace(result, found=True, reason=f"{first} It is there before the first step. {why}")
    replay = replayer.replay(run, place.step, nonfinite=place.kind)
    # A run's last step is measured in full, so the replay may know an activation where the run knew only its loss.
    measured = replay.run.first_nonfinite
    earliest = measured if measured and measured.step == place.step and place.kind == "loss" else place
    first = describe_first_nonfinite(earliest, run.workload.ranks)
    if replay.differs_at:
        result = replace(result, notes=[f"The replay does not repeat the run, from {replay.differs_at.describe()}."])
    if (row := _first_origin(replay, place)) is None:
        why = "No operator made one in the replay, so it does not repeat, or arose in memory or outside torch."
        return replace(result, reason=f"{first} {why}")
    output = row["output"]
    operator = Operator(
        row["operator"], row["phase"], row["module"], row["source"], row["shapes"], output["shape"], output["dtype"]
    )
    return replace(
        result, found=True, reason=f"{first} {_origin(row)}", operator=None if row["how"] == "read" else operator
    )


def unwritten_memory(replayer: Replayer, run: Run) -> tuple[str | None, str] | None:
    """Return the line and a sentence, if the run's NaN is that with which deterministic mode fills new memory."""
    place = _exact_place(replayer, run)
    if place is None:
        return None
    is_initial = place.step < run.first_step
    step, kind = (run.first_step, "loss") if is_initial else (place.step, place.kind)
    replay = replayer.replay(run, step, nonfinite=kind, from_start=True)
    row = _first_origin(replay, place)
    if row is None or row["how"] != "allocated":
        return None
    if is_initial:
        return row["source"], f"'{place.tensor}' is never initialised, so it holds what the memory held. Fill it."
    return row["source"], "A tensor is read before all of it is written. Use torch.zeros, or fill it."


def _exact_place(replayer: Replayer, run: Run) -> FirstNonfinite | None:
    place = run.first_nonfinite
    if place and place.is_exact:
        return place
    return replayer.measure(run, place.step if place else _step_with_nonfinite(run)).first_nonfinite


def _first_origin(replay: Replay, place: FirstNonfinite) -> Row | None:
    # Other ranks only receive the NaN, from a collective.
    rows = [row for rank in (place.rank, *replay.operators) for row in replay.operators.get(rank, ())]
    return min(rows, key=lambda row: row["how"] == "read", default=None) if replay.run.nonfinite else None


def _step_with_nonfinite(run: Run) -> int:
    step = step_of_nonfinite_loss(run.losses, run.first_step)
    return run.last_step if step is None else step


def _origin(row: Row) -> str:
    place = describe_place(row)
    if row["how"] == "allocated":
        return f"{place} reserved memory that is read before it is written. Deterministic mode fills that with NaN."
    if row["how"] == "read":
        return f"No operator of that step made it: {place} is the first to read it. Look at the data, or at NumPy code."
    if row["how"] == "constant":
        return f"{place} puts in an infinity on purpose, as for a mask, and it reaches the loss or the weights."
    made = "NaN" if row["output"]["nans"] else "infinity"
    if row["node"]:
        place = place.replace("the backward pass", f"the backward pass ({row['node']})", 1)
    if any(values["infinities"] for values in row["inputs"]):
        return f"{place} makes {made} from an infinity in its input, as where a mask hides a whole row."
    return f"{place} makes {made} from finite inputs: {_what_was_special(row)}."


def _what_was_special(row: Row) -> str:
    name = row["operator"].split(".")[1].removeprefix("_foreach_").rstrip("_")
    inputs: list[dict[str, Any]] = row["inputs"]
    output = row["output"]
    if any(0 in shape for shape in row["shapes"]):
        return "its input is empty"
    if not inputs:
        return "it has no floating-point input"
    # A foreach operator has a list in each position.
    is_list = "_foreach_" in row["operator"]
    operands = inputs if is_list else inputs[:1]
    low, high = min(each["min"] for each in operands), max(each["max"] for each in operands)
    if output["nans"] and low < _LOWEST.get(name, -math.inf):
        return f"its input has a {'negative value' if _LOWEST[name] == 0 else 'value out of range'}, {low:.8g}"
    if output["nans"] and high > _HIGHEST.get(name, math.inf):
        return f"its input has a value out of range, {high:.8g}"
    if name in _ZERO_AT and (zeros := sum(each["zeros"] for each in (inputs if is_list else [inputs[_ZERO_AT[name]]]))):
        return f"its {'divisor' if _ZERO_AT[name] else 'input'} has {counted(zeros, 'zero')}"
    largest = max(max(-each["min"], each["max"]) for each in inputs)
    if name in _HIGHEST and largest == 1:
        return "its input reaches 1, where the result is infinite"
    if name == "div" and row["arguments"].get("other") in ("0", "0.0"):
        return "its divisor is zero"
    if output["infinities"] or largest > output["limit"] ** _LARGE:
        dtype, limit = output["dtype"], output["limit"]
        return f"the result overflows {dtype}, which ends at {limit:.3g}, from inputs of up to {largest:.3g}"
    if name.startswith("nll_loss"):
        return "it divides by zero, as when every label is ignore_index"
    if name in ("std", "var", "std_mean", "var_mean"):
        return "it has too few elements for a variance"
    zeros = sum(each["zeros"] for each in inputs)
    return f"its inputs have {counted(zeros, 'zero')}, and values up to {largest:.3g}"
