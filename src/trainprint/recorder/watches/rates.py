"""Watches for learning rates that fall to nothing while the training goes on."""

import weakref

from torch.optim import Optimizer

from trainprint.core.facts import Facts
from trainprint.recorder.watches.values import number_or

# OneCycleLR ends at 4e-6 of its peak, and ReduceLROnPlateau takes a training that has converged down to 1e-8.
_COLLAPSED_SHARE_OF_PEAK, _COLLAPSED_RATE = 1e-6, 1e-9


class RateWatch:
    """One optimizer or group may be stopped on purpose, so only the highest rate of all counts."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._peaks: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()

    def see_optimizer(self, step: int, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            return
        rate = max((number_or(group.get("lr"), 1.0) for group in optimizer.param_groups), default=0)
        peak = self._peaks[optimizer] = max(rate, self._peaks.get(optimizer, 0))
        if rate > min(_COLLAPSED_SHARE_OF_PEAK * peak, _COLLAPSED_RATE):
            self._facts.pop("collapsed_rate", None)
        elif peak:
            self._facts.setdefault("collapsed_rate", {"step": step, "rate": rate, "peak": peak})
