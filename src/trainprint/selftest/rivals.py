"""Other ways to notice a fault, given the same trainings. Each says at which step it first would, if at all."""

from collections.abc import Callable
from itertools import zip_longest

import torch

from trainprint.selftest.faults import STEPS
from trainprint.selftest.oracle import Row

# The loss, and the modules whose output is the logits.
_CHECKPOINTED = ("loss", "head", "classifier.1")


def rivals_steps(clean: list[Row], rows: list[Row]) -> dict[str, int | None]:
    def first(watched: Callable[[Row], bool], figure: Callable[[Row], object]) -> int | None:
        for left, right in zip_longest(filter(watched, clean), filter(watched, rows)):
            if left != right and (left is None or right is None or figure(left) != figure(right)):
                return int((right or left).step)
        return None

    return {
        # A run that is too short for a checkpoint of SuperBench's has one at its last step.
        "superbench": first(lambda row: row.step == STEPS and row.tensor in _CHECKPOINTED, _first_mean),
        "loss": first(lambda row: row.kind == "loss", _content),
        "hash_tensor": first(lambda row: bool(row.content), lambda row: torch.hash_tensor(row.values()).item()),
        "final_weights": first(lambda row: row.step == STEPS and row.kind == "weight", _content),
    }


def _content(row: Row) -> bytes:
    """Stand in for a perfect hash."""
    return row.content


def _first_mean(row: Row) -> float:
    """Return the loss itself, or the mean of the first sample's logits."""
    return row.values().reshape(row.shape or (1,))[0].float().mean().item()
