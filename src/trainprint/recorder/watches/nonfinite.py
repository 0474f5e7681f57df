"""Notices the step in which a user's training first has NaN or infinity. The trace counts them only at some steps."""

import math
import weakref
from collections.abc import Iterable

import torch

from trainprint.core.facts import Facts, NonfiniteRow
from trainprint.recorder.names import Model, Named
from trainprint.recorder.stats import read_stats, tensor_stats
from trainprint.recorder.watches.values import readable

_MAX_INPUTS = 64


class NonfiniteWatch:
    """It reads the weights after each update. A step that loss scaling skips leaves them finite, and is passed over."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._facts["watches_nonfinite"] = True
        self._inputs: Named = []
        self._examined: weakref.WeakSet[Model] = weakref.WeakSet()

    def see_input(self, name: str, tensor: torch.Tensor) -> None:
        if len(self._inputs) < _MAX_INPUTS:
            self._inputs.append((name, tensor))

    def backward_begins(self, step: int, models: Iterable[Model]) -> None:
        for model in models:
            if model not in self._examined:
                self._examined.add(model)
                self._note(step - 1, _nonfinite("weight", model.parameters()))

    def optimizer_ends(self, step: int, named: Named) -> None:
        if "nonfinite" in self._facts:
            return
        weights = [weight for _, each in named if (weight := readable(each)) is not None]
        if not _look_finite(weights):
            gradients = [(name, each.grad) for name, each in reversed(named) if each.grad is not None]
            if spoilt := _nonfinite("weight", named):
                self._note(step, _nonfinite("input", self._inputs) + _nonfinite("gradient", gradients) + spoilt)

    def step_ends(self, step: int, loss: float | None) -> None:
        if loss is not None and not math.isfinite(loss) and "nonfinite" not in self._facts:
            self._note(step, _nonfinite("input", self._inputs))
        self._inputs.clear()

    def _note(self, step: int, rows: list[NonfiniteRow]) -> None:
        if rows:
            self._facts.setdefault("nonfinite", {"step": step, "rows": rows})


def _look_finite(tensors: list[torch.Tensor]) -> bool:
    """A sum is the quickest pass over memory on a CPU. On an accelerator, the norm takes many tensors in one launch."""
    if all(tensor.is_cpu for tensor in tensors):
        return all(math.isfinite(tensor.sum().item()) for tensor in tensors)
    return math.isfinite(torch.nn.utils.get_total_norm(tensors))


def _nonfinite(kind: str, named: Named) -> list[NonfiniteRow]:
    """Return the first tensor with NaN, and any with infinity before it."""
    rows: list[NonfiniteRow] = []
    for name, tensor in named:
        (size,) = tensor_stats([tensor]) if tensor.is_sparse or readable(tensor) is not None else [None]
        norm, count = (0, 0) if size is None else read_stats([size])[0]
        if count and (not rows or math.isnan(norm)):
            rows.append({"kind": kind, "tensor": name, "has_nan": math.isnan(norm)})
            if math.isnan(norm):
                break
    return rows
