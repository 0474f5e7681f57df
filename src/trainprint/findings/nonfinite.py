"""Finds the first tensor of a rank whose NaN or infinity went on to spoil the loss or the weights."""

import math
from collections.abc import Sequence

from trainprint.core.facts import Facts, NonfiniteRow
from trainprint.core.places import FirstNonfinite, step_of_nonfinite_loss

_FORWARD = ("input", "activation", "loss")
_LATER = ("local_gradient", "gradient", "weight")
Measured = tuple[str, str, float, int]
"""A tensor's kind, name, norm and count of non-finite values."""


class NonfiniteSearch:
    """It is shown the steps that kept norms, and holds on to the last sound one and the first that is not."""

    def __init__(self) -> None:
        self._sound_steps: list[int] = []
        self._step: int | None = None
        self._rows: list[Measured] = []
        self._is_found = False

    def add(self, step: int, rows: list[Measured]) -> None:
        if step != self._step and not self._is_found:
            self._step, self._rows = step, []
        if step == self._step:
            self._rows += rows
            self._is_found |= any(count for kind, _, _, count in rows if kind in ("loss", "weight"))
            if not self._is_found and any(kind == "weight" for kind, *_ in rows):
                self._sound_steps.append(step)

    def first(self, rank: int, facts: Facts, first_step: int, losses: Sequence[float | None]) -> FirstNonfinite | None:
        loss_step = step_of_nonfinite_loss(losses, first_step)
        measured_step, watched = self._step if self._is_found else None, facts.get("nonfinite")
        steps = [each for each in (loss_step, measured_step, watched and watched["step"]) if each is not None]
        if not steps:
            return None
        step = min(steps)
        rows: list[NonfiniteRow | None] = list(watched["rows"]) if watched and watched["step"] == step else []
        if step == measured_step and (not rows or any(kind in _FORWARD for kind, *_ in self._rows)):
            rows = [
                {"kind": kind, "tensor": name, "has_nan": math.isnan(norm)} if count else None
                for kind, name, norm, count in _before_evaluation(self._rows)
            ]
        kind, tensor = _in_forward_pass(rows) if step == loss_step else _after_forward_pass(rows)
        is_exact = facts.get("watches_nonfinite", False) or step <= first_step or step - 1 in self._sound_steps
        return FirstNonfinite(step, rank, kind, tensor, is_exact)


def earliest(places: Sequence[FirstNonfinite | None]) -> FirstNonfinite | None:
    """Choose among ranks. A collective passes one rank's NaN on to all, so the earliest kind is where it began."""
    order = (*_FORWARD, *_LATER)
    return min(filter(None, places), key=lambda place: (place.step, order.index(place.kind)), default=None)


def _before_evaluation(rows: list[Measured]) -> list[Measured]:
    end = max((position + 1 for position, row in enumerate(rows) if row[0] not in ("input", "activation")), default=0)
    return rows[:end]


def _in_forward_pass(rows: list[NonfiniteRow | None]) -> tuple[str, str]:
    """Infinity alone may be meant, as in a mask. It counts only in an unbroken line of activations up to the NaN."""
    for position, row in enumerate(rows):
        if row and row["kind"] in _FORWARD and (row["has_nan"] or row["kind"] == "loss"):
            first = row
            for earlier in reversed(rows[:position] if row["kind"] != "input" else []):
                if earlier is None or earlier["kind"] != "activation":
                    break
                first = earlier
            return first["kind"], first["tensor"]
    return "loss", "loss"


def _after_forward_pass(rows: list[NonfiniteRow | None]) -> tuple[str, str]:
    return next(((row["kind"], row["tensor"]) for row in rows if row and row["kind"] in _LATER), ("loss", "loss"))
