"""Compares the state of a step that is no tensor: the optimizers' settings, the loss scale and the modules' modes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainprint.comparison.trace import Trace
from trainprint.core.places import Divergence
from trainprint.core.step_settings import IN_EVAL_MODE, LOSS_SCALE, OPTIMIZER

_UPDATED = ("weight", "optimizer")
_SCALED = ("local_gradient", "gradient", *_UPDATED)
_MAX_NAMED = 3


@dataclass(frozen=True)
class Mismatch:
    step: int
    name: str
    first: Any
    second: Any

    @property
    def key(self) -> str:
        return self.name.split(".", 3)[-1]


def mismatches(expected: Trace, actual: Trace, rank: int, first_step: int, last_step: int) -> Iterator[Mismatch]:
    """Yield each setting that both runs kept, at the first of these steps in which it differs."""
    changes: dict[int, list[tuple[int, str, str]]] = {first_step: []}
    for side, trace in enumerate((expected, actual)):
        for row in trace.step_settings(rank).to_pylist():
            if row["step"] <= last_step:
                changes.setdefault(max(row["step"], first_step), []).append((side, row["setting"], row["value"]))
    values: tuple[dict[str, str], dict[str, str]] = ({}, {})
    named = set()
    for step, rows in sorted(changes.items()):
        for side, name, value in rows:
            values[side][name] = value
        for name in dict.fromkeys(name for _, name, _ in rows):
            if name not in named and name in values[0] and values[1].get(name, values[0][name]) != values[0][name]:
                named.add(name)
                yield Mismatch(step, name, _parsed(values[0][name]), _parsed(values[1][name]))


def setting_that_explains(expected: Trace, actual: Trace, place: Divergence) -> str | None:
    """Name the settings that differ, if they act on the tensor at which the runs first do."""
    every = max(trace.run.workload.every for trace in (expected, actual))
    first_step = max(place.step - every + 1, expected.run.first_step, actual.run.first_step)
    # Between two recorded steps, a setting has time to reach any tensor.
    is_direct = every == 1 and expected.run.workload.kinds & actual.run.workload.kinds >= {"weight", "activation"}
    words = []
    for each in mismatches(expected, actual, place.rank, first_step, place.step):
        if each.name == IN_EVAL_MODE and (not is_direct or place.kind not in _UPDATED):
            words += _mode_words(each, place, is_direct=is_direct)
        elif each.name == LOSS_SCALE and (not is_direct or place.kind in _SCALED):
            words.append(_value_words("the loss scale", each))
        elif each.name.startswith(OPTIMIZER) and (not is_direct or place.kind in _UPDATED):
            words.append(_value_words(_optimizer_subject(each), each))
    return "; ".join(words[:_MAX_NAMED]) or None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _optimizer_subject(mismatch: Mismatch) -> str:
    subject = "the learning rate" if mismatch.key == "lr" else f"the optimizer's {mismatch.key}"
    numbers = zip(("group", "optimizer"), reversed(mismatch.name.split(".")[1:3]), strict=False)
    return " of ".join([subject, *(f"{noun} {number}" for noun, number in numbers if number != "0")])


def _value_words(subject: str, mismatch: Mismatch) -> str:
    values = (mismatch.first, mismatch.second)
    shown = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in values]
    first, second = map(str, values) if shown[0] == shown[1] else shown
    return f"at step {mismatch.step}, {subject} is {first} in the first run, and {second} in the second"


def _mode_words(mismatch: Mismatch, place: Divergence, *, is_direct: bool) -> list[str]:
    sides = [list(map(str, each)) if isinstance(each, list) else [] for each in (mismatch.first, mismatch.second)]
    for own, other, words in ((*sides, ("first", "second")), (*reversed(sides), ("second", "first"))):
        shared = set(other)
        only = [name for name in own if name not in shared]
        # A mode acts in its module's own code, which may call a function where no output is recorded.
        around = [name for name in only if not name or f"{place.tensor}.".startswith((f"{name}.", f"{name}["))]
        if around or (only and (not is_direct or place.kind != "activation")):
            module = (around or only)[0]
            subject = f"'{module}'" if module else "the model"
            return [f"{subject} trains in eval mode in the {words[0]} run, and in train mode in the {words[1]}"]
    return []
