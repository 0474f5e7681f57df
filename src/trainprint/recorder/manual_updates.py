"""Finds the steps of a training that has no optimizer, and updates its weights by hand."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from trainprint.digests.logical_bytes import UnreadableTensorError
from trainprint.digests.queue import DigestQueue


class ManualUpdates:
    """Stands in for the optimizer. A step has ended once the weights that a backward pass reached have changed.

    The weights are compared by digest, since an update through `.data` leaves no other sign.
    """

    def __init__(self) -> None:
        self.state: dict[torch.Tensor, Any] = {}
        self.is_pending = False
        """A backward pass has run, and its update has not been seen yet."""
        self._weights: dict[int, torch.Tensor] = {}
        self._digests = b""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self._weights.values())}]

    def find_weights(self, losses: list[torch.Tensor]) -> None:
        """Call this before the backward pass."""
        leaves = list(_leaves(losses))
        # Beside a module's parameters, any other tensor that wants a gradient is an input.
        weights = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves
        earlier = self._weights if self.is_pending else {}
        self._weights = earlier | {id(weight): weight for weight in weights}

    def await_update(self) -> None:
        """Call this after the backward pass."""
        self._digests, self.is_pending = self._digest(), True

    def take_update(self) -> bool:
        """Say whether the weights have changed since the backward pass."""
        if not self.is_pending or self._digest() == self._digests:
            return False
        self.is_pending = False
        return True

    def _digest(self) -> bytes:
        queue = DigestQueue()
        with suppress(UnreadableTensorError):
            queue.add_many(list(self._weights.values()))
        return queue.drain()


def _leaves(losses: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    waiting: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            yield leaf
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
