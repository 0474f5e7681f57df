"""Puts what one process's sensors find into words, and keeps its report file up to date."""

import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainprint.core.guard_plan import GuardPlan
from trainprint.core.guard_result import Alarm, GuardReport, GuardResult
from trainprint.core.operators import Operator
from trainprint.core.places import WHOLE_MODEL, Divergence, FirstNonfinite, describe_first_nonfinite
from trainprint.core.progress import announce
from trainprint.core.rank_variables import local_positions
from trainprint.core.verdict import Verdict
from trainprint.guarding.calls import NotCoveredError
from trainprint.guarding.checked_step import Sighting
from trainprint.guarding.nonfinite import Nonfinite
from trainprint.guarding.peers import Peers
from trainprint.guarding.replicas import Split
from trainprint.recorder.names import Models
from trainprint.recorder.platform import PlatformReader, describe_device

_PHASES = {
    "forward": "the forward pass",
    "recomputation": "the recomputed forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
}


class Reporter:
    def __init__(self, plan: GuardPlan, peers: Peers, on_alarm: Callable[[], None]) -> None:
        self._plan, self._peers, self._on_alarm = plan, peers, on_alarm
        self.result, self.models = GuardResult(), Models()
        self.device = torch.device("cpu")
        self._platform: dict[str, Any] | None = None
        self._token = uuid.uuid4().hex

    def has_raised(self, verdict: Verdict) -> bool:
        return any(alarm.verdict is verdict for alarm in self.result.alarms)

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def of_operator(self, step: int, sighting: Sighting) -> Alarm:
        mismatch, call = sighting.mismatch, sighting.call
        operator = Operator(
            name=str(call.operator),
            phase="forward" if sighting.phase == "recomputation" else sighting.phase,
            module=None if sighting.module is None else self._module_name(sighting.module),
            source=sighting.source,
            input_shapes=[list(each.shape) for each in call.tensors],
            output_shape=mismatch.shape,
            dtype=mismatch.dtype,
            difference=mismatch.distance,
        )
        module = f" of '{operator.module}'" if operator.module else ""
        source = f" ({operator.source})" if operator.source else ""
        reason = f"{self._when(step)}, {operator.name} in {_PHASES[sighting.phase]}{module}{source} {mismatch.words}"
        place = self._place(step, "operator", operator.name, mismatch.index, mismatch.bit)
        return Alarm(mismatch.verdict, reason, place, describe_device(call.device), operator)

    def of_split(self, step: int, split: Split) -> Alarm:
        name = self._weight_name(split.weight)
        reason = f"After step {step:,}, the replicated weight '{name}' {split.words}"
        place = self._place(step, "weight", name, split.location.index, split.location.bit)
        return Alarm(split.verdict, reason, place, describe_device(split.weight.device), suspects=split.suspects)

    def of_nonfinite(self, found: Nonfinite) -> Alarm:
        name = "loss" if found.weight is None else self._weight_name(found.weight)
        first = FirstNonfinite(found.step, self._peers.rank, found.kind, name, is_exact=found.kind != "weight")
        reason = describe_first_nonfinite(first, self._peers.ranks)
        return Alarm(Verdict.NONFINITE, reason, self._place(found.step, found.kind, name), describe_device(self.device))

    def raise_alarm(self, alarm: Alarm, save_reproducer: Callable[[Path], None] | None = None) -> None:
        """Report the first alarm of each verdict at once. A faulty device would otherwise fill the log."""
        if self.has_raised(alarm.verdict):
            return
        announce(f"the guard finds {alarm.verdict.upper()} on {self._plan.node}. {alarm.reason}")
        # A NaN on a device is learnt of a step late.
        last_clean = self.result.last_clean_step if (self.result.last_clean_step or 0) < alarm.place.step else None
        self.result.alarms.append(replace(alarm, last_clean_step=last_clean))
        if save_reproducer:
            folder = Path(self._plan.folder, f"{self._name}-{alarm.verdict}")
            try:
                save_reproducer(folder)
            except (NotCoveredError, OSError, RuntimeError) as error:
                shutil.rmtree(folder, ignore_errors=True)
                self.note(f"No reproducer could be saved: {error}.")
        self.write()
        self._on_alarm()

    def write(self) -> None:
        if self._platform is None:
            self._platform = PlatformReader().read(self.device, [], self._peers.ranks)
        report = GuardReport(self.result, self._platform, describe_device(self.device), local_positions())
        report.save(self._plan.folder, self._name)

    @property
    def _name(self) -> str:
        """Ranks that were forked share their token."""
        return f"{self._token}-{os.getpid()}"

    def _when(self, step: int) -> str:
        return f"At step {step:,}{f' on rank {self._peers.rank}' if self._peers.ranks > 1 else ''}"

    def _place(
        self, step: int, kind: str, name: str, index: list[int] | None = None, bit: int | None = None
    ) -> Divergence:
        return Divergence(step, self._peers.rank, kind, name, index, bit, self._plan.node)

    def _module_name(self, module: nn.Module) -> str:
        if id(module) not in self.models.by_module:
            self.models.discover(module)
        return self.models.by_module.get(id(module), [type(module).__name__])[0] or WHOLE_MODEL

    def _weight_name(self, weight: Tensor) -> str:
        self.models.discover([weight])
        named = (name for model in self.models.known for name, each in model.parameters() if each is weight)
        return next(named, f"a tensor of shape {list(weight.shape)}")
