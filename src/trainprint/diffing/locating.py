"""Finds the first tensor of a step that is wrong beyond its tolerance, and the module to blame.

Gradients and updates decide. A refactoring may change a module's output and leave the training as it is, as when a
scale moves to the next module, so an activation counts only if its error goes on to reach them.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from trainprint.diffing.batches import compare_batches
from trainprint.diffing.distance import length, norm_of
from trainprint.diffing.measures import Measure, StepMeasures, module_of
from trainprint.store.sketches import Key, Sketches

# An error that is this many times smaller further on has been undone, and not merely diluted.
_UNDONE = 1000
# A gradient with a larger tolerance than this is rounding noise around zero.
_COARSE = 0.01
# An activation that is further off than this, under gradients that agree, holds another quantity.
_SUBTLE = 1e-3


@dataclass(frozen=True)
class Finding:
    measure: Measure
    module: str
    stage: Literal["data", "masks", "forward", "backward", "update", "evaluation"]
    source: str | None = None
    factor: float | None = None
    """It is set if the second side's tensor is the first side's times this. For gradients, it holds for them all."""
    is_trained: bool = False
    """It is set for the update of a tensor that has a gradient, unlike a buffer or an EMA copy."""
    is_padded_otherwise: bool = False
    """The sides padded their samples to other lengths, so no activation could show where the difference begins."""


def first_finding(
    step: StepMeasures, sides: tuple[Sketches, Sketches], trusted: Collection[Key] | None = None
) -> Finding | None:
    """`trusted` lists the activations that agreed in fp64. With it, those decide by themselves, and no others count."""
    forward = step.forward if trusted is None else [each for each in step.forward if each.key in trusted]
    wrong_gradients = [each for each in step.gradients if each.exceeds]
    batches = compare_batches(sides, step.step)
    suspects = [] if batches.is_padded_otherwise else _lasting_errors(forward)
    if trusted is None:
        reach = max((each.error for each in step.gradients if each.exceeds or each.tolerance < _COARSE), default=0)
        suspects = [each for each in suspects if each.error <= reach * _UNDONE]
        suspects = suspects if wrong_gradients else [each for each in suspects if each.error < _SUBTLE]
    if suspects or wrong_gradients:
        if batches.other_samples:
            return Finding(batches.other_samples, "", "data")
        if suspects:
            return _of_activation(suspects[0], "forward", sides[1])
        results = [each for each in step.forward if each.key.kind == "output" and each.sketches[1].is_outermost]
        is_forward_right = bool(results) and not results[-1].exceeds
        if wrong_gradients[0].has_other_draws and not is_forward_right:
            return Finding(wrong_gradients[0], module_of(wrong_gradients[0].key), "masks")
        finding = _of_gradients(step.gradients, wrong_gradients, sides[1])
        return replace(finding, is_padded_otherwise=batches.is_padded_otherwise)
    if wrong := next((each for each in step.updates if each.exceeds), None):
        module, is_trained = module_of(wrong.key), any(each.name == wrong.name for each in step.gradients)
        return Finding(wrong, module, "update", _source_of(module, sides[1]), _factor(wrong), is_trained)
    return _in_evaluation(step, sides, trusted)


def is_comparable_evaluation(step: StepMeasures, sides: tuple[Sketches, Sketches]) -> bool:
    results = [each for each in step.evaluation if each.sketches[1].is_outermost and each.key.kind == "output"]
    is_same_length = all(each.sketches[0].rows == each.sketches[1].rows for each in results)
    return bool(results) and is_same_length and not compare_batches(sides, step.step, is_evaluation=True).other_samples


def _in_evaluation(
    step: StepMeasures, sides: tuple[Sketches, Sketches], trusted: Collection[Key] | None
) -> Finding | None:
    evaluation = [each for each in step.evaluation if trusted is None or each.key in trusted]
    results = [each for each in evaluation if each.sketches[1].is_outermost and each.key.kind == "output"]
    if not any(each.exceeds for each in results):
        return None
    batches = compare_batches(sides, step.step, is_evaluation=True)
    if is_comparable_evaluation(step, sides):
        wrong = _lasting_errors(results if batches.is_padded_otherwise else evaluation)[0]
        finding = _of_activation(wrong, "evaluation", sides[1])
    elif sides[1].optimizers:
        return None
    else:
        finding = Finding(batches.other_samples or results[0], "", "data")
    return replace(finding, is_padded_otherwise=batches.is_padded_otherwise)


def _lasting_errors(activations: list[Measure]) -> list[Measure]:
    """Return the activations beyond their tolerance, apart from those that a module around them undoes."""
    outputs = {each.key.name: each for each in activations if each.key.kind == "output" and each.key.slot == 0}

    def is_undone(wrong: Measure) -> bool:
        around = [wrong.key.name] * (wrong.key.kind == "input") + _enclosing(wrong.key.name)
        ends = (outputs[name] for name in around if name in outputs)
        return any(not end.exceeds and end.error * _UNDONE < wrong.error for end in ends)

    wrong = [each for each in activations if each.exceeds]
    return [each for each in wrong if not is_undone(each)] or [
        each for each in wrong if each.sketches[1].is_outermost and each.key.kind == "output"
    ]


def _enclosing(name: str) -> list[str]:
    """List the modules around this one, the nearest first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:end]) for end in range(len(parts) - 1, -1, -1)]


def _of_activation(wrong: Measure, stage: Literal["forward", "evaluation"], side: Sketches) -> Finding:
    module, sketch = wrong.key.name, wrong.sketches[1]
    if wrong.key.kind == "input" and not sketch.is_outermost:
        # What comes into a module wrong was computed by the code that calls it. A ModuleList has no such code.
        called = {key.name for key in side.rows if key.kind == "output"}
        module = next((name for name in _enclosing(module) if name in called), "")
    return Finding(wrong, module, "masks" if wrong.has_other_draws else stage, sketch.source)


def _of_gradients(gradients: list[Measure], wrong: list[Measure], side: Sketches) -> Finding:
    first, factor = wrong[0], _factor(wrong[0])
    if any(not each.exceeds and each.tolerance < _COARSE and norm_of(each.sketches[0]) for each in gradients):
        factor = None
    # Clipping scales all gradients alike when one is wrong. The fault is where that stops explaining them.
    if factor and (other := next((each for each in wrong if not _is_scaled(each, factor)), None)):
        first, factor = other, None
    module = module_of(first.key)
    return Finding(first, module, "backward", _source_of(module, side), factor)


def _factor(measure: Measure) -> float | None:
    one, other = (sketch.values for sketch in measure.sketches)
    if not (measure.is_finite and one.any()):
        return None
    factor = float(one @ other / (one @ one))
    return factor if _is_scaled(measure, factor) else None


def _is_scaled(measure: Measure, factor: float) -> bool:
    one, other = (sketch.values for sketch in measure.sketches)
    return length(other - factor * one) <= measure.tolerance * max(length(one), length(other))


def _source_of(module: str, side: Sketches) -> str | None:
    return next((each.source for key, each in side.rows.items() if key.kind == "output" and key.name == module), None)
