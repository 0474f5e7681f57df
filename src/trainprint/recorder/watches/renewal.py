"""Tells a loop that means to take a new batch at each step from one that trains on all its data at once."""

import functools
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any

import torch

from trainprint.core.facts import Facts
from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.recorder import torch_internals

_SEEDERS = (("torch", "manual_seed"), ("random", "seed"), ("numpy.random", "seed"), ("numpy.random", "default_rng"))
_WATCHED_STEPS = 3


class RenewalWatch:
    """It looks at the first few steps only, and then leaves the seeding functions as it found them."""

    def __init__(self, facts: Facts) -> None:
        self.is_watching = True
        self._facts = facts
        self._steps = 0
        self._slice: torch.Tensor | None = None
        self._seeds: list[set[int]] = []
        """Those that each step has set, from the second step on."""
        self._wrappers = ExitStack()

    def see_inputs(self, arguments: Sequence[Any]) -> None:
        batch = next((each for each in arguments if type(each) in PLAIN_TYPES and each.grad_fn is None), None)
        whole = None if batch is None or batch.is_nested else torch_internals.viewed_tensor(batch)
        if batch is None or whole is None or not batch.dim() or whole.shape[1:] != batch.shape[1:]:
            return
        if whole.numel() >= 2 * batch.numel():
            if self._slice is not None and self._slice is not batch and self._steps:
                self._facts.setdefault("renewal", "slice")
            self._slice = batch

    def step_ends(self) -> None:
        self._steps += 1
        if self.is_watching:
            self._note_repeated_seed()
        if self._steps == 1:
            for module, name in _SEEDERS:
                if module in sys.modules:
                    self._wrap(sys.modules[module], name)
        elif self._steps == _WATCHED_STEPS:
            self.close()

    def close(self) -> None:
        self.is_watching, self._slice = False, None
        self._wrappers.close()

    def _note_repeated_seed(self) -> None:
        """A seed that follows the step's number, as for dropout, does not hold the batch still."""
        if self._seeds and set.intersection(*self._seeds):
            self._facts["renewal"] = "seed"
        elif self._facts.get("renewal") == "seed":
            del self._facts["renewal"]
        self._seeds.append(set())

    def _wrap(self, module: Any, name: str) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def seed(*args: Any, **kwargs: Any) -> Any:
            if self.is_watching:
                self._seeds[-1].update(int(each) for each in (*args, *kwargs.values()) if isinstance(each, Integral))
            return original(*args, **kwargs)

        setattr(module, name, seed)

        @self._wrappers.callback
        def restore() -> None:
            if getattr(module, name) is seed:
                setattr(module, name, original)
