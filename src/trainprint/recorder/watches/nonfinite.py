"""Notices the step in which a user's training first has NaN or infinity. The trace counts them only at some steps."""

import cmath
import functools
import math
import weakref
from collections.abc import Callable, Iterable

import torch

from trainprint.core.facts import Facts, NonfiniteRow
from trainprint.digests.layouts import Layout, ReusableLayout, reusable_layout
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder.names import Model, Named
from trainprint.recorder.stats import StatsQueue
from trainprint.recorder.watches.values import readable

_MAX_INPUTS = 64


class NonfiniteWatch:
    """It reads the weights after each update. A step that loss scaling skips leaves them finite, and is passed over."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._facts["watches_nonfinite"] = True
        self._inputs: Named = []
        self._updates: list[_Measured] = []
        self._layout: ReusableLayout | None = None
        self._examined: weakref.WeakSet[Model] = weakref.WeakSet()

    def see_input(self, name: str, tensor: torch.Tensor) -> None:
        if len(self._inputs) < _MAX_INPUTS:
            self._inputs.append((name, tensor))

    def backward_begins(self, step: int, models: Iterable[Model]) -> None:
        for model in models:
            if model not in self._examined:
                self._examined.add(model)
                self._note(step - 1, _Measured({"weight": model.parameters()}).nonfinite("weight"))

    def optimizer_ends(self, named: Named) -> None:
        """To ask whether the weights are finite would wait for an accelerator, so there all is measured at once."""
        if "nonfinite" in self._facts or not named:
            return
        weights = [weight for _, weight in named]
        if weights[0].is_cpu and self._look_finite(weights):
            return
        gradients = [(name, gradient) for name, each in reversed(named) if (gradient := each.grad) is not None]
        self._updates.append(
            _Measured({"input": self._inputs, "gradient": gradients, "weight": named}, self._layout_of)
        )

    def step_ends(self, step: int) -> Callable[[float | None], None]:
        """Return what to call with the step's loss, once that is known."""
        inputs, updates, self._inputs, self._updates = self._inputs, self._updates, [], []
        if updates:
            inputs = []

        def see_loss(loss: float | None) -> None:
            for update in updates:
                if spoilt := update.nonfinite("weight"):
                    self._note(step, update.nonfinite("input") + update.nonfinite("gradient") + spoilt)
            if loss is not None and not math.isfinite(loss) and "nonfinite" not in self._facts:
                self._note(step, (updates[-1] if updates else _Measured({"input": inputs})).nonfinite("input"))

        return see_loss

    def _note(self, step: int, rows: list[NonfiniteRow]) -> None:
        if rows:
            self._facts.setdefault("nonfinite", {"step": step, "rows": rows})

    def _layout_of(self, tensors: list[torch.Tensor]) -> Layout | None:
        if not (self._layout and self._layout.take_on(tensors)):
            self._layout = reusable_layout(tensors)
        return self._layout

    def _look_finite(self, weights: list[torch.Tensor]) -> bool:
        """A sum is the quickest pass over memory on a CPU."""
        layout = self._layout_of(weights)
        if layout is None or not all(all(group.formats) for group in layout.groups):
            weights = [weight for each in weights if (weight := readable(each)) is not None]
        return cmath.isfinite(sum(map(torch.Tensor.item, map(torch.Tensor.sum, weights))))


class _Measured:
    """The norms and non-finite counts that some tensors of several kinds had when this was made."""

    def __init__(
        self, by_kind: dict[str, Named], layout_of: Callable[[list[torch.Tensor]], Layout | None] = lambda _: None
    ) -> None:
        tensors = [tensor for named in by_kind.values() for _, tensor in named]
        if (layout := layout_of(tensors)) is None:
            by_kind = {kind: list(filter(_has_values, named)) for kind, named in by_kind.items()}
            tensors = [tensor for named in by_kind.values() for _, tensor in named]
        self._names = [(kind, name) for kind, named in by_kind.items() for name, _ in named]
        (queue := StatsQueue()).add_many(tensors, layout)
        self._read = functools.cache(queue.take())

    def nonfinite(self, wanted: str) -> list[NonfiniteRow]:
        """Return the first tensor of a kind with NaN, and any with infinity before it."""
        rows: list[NonfiniteRow] = []
        for (kind, name), stats in zip(self._names, self._read(), strict=True):
            if stats and stats[1] and kind == wanted and (not rows or math.isnan(stats[0])):
                rows.append({"kind": kind, "tensor": name, "has_nan": math.isnan(stats[0])})
                if math.isnan(stats[0]):
                    break
        return rows


def _has_values(pair: tuple[str, torch.Tensor]) -> bool:
    with unobserved():
        return pair[1].is_sparse or readable(pair[1]) is not None
