"""Tells each watch of the events that it needs. None of them changes the training."""

from collections.abc import Callable, Collection

import torch
from torch.optim import Optimizer

from trainprint.core.facts import Facts
from trainprint.core.plan import Plan
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals
from trainprint.recorder.names import Model, Named
from trainprint.recorder.watches.loaders import LoaderWatch
from trainprint.recorder.watches.modes import ModeWatch
from trainprint.recorder.watches.nonfinite import NonfiniteWatch
from trainprint.recorder.watches.optimizers import OptimizerWatch
from trainprint.recorder.watches.parameters import ParameterWatch
from trainprint.recorder.watches.rates import RateWatch
from trainprint.recorder.watches.renewal import RenewalWatch
from trainprint.recorder.watches.samples import SampleWatch
from trainprint.recorder.watches.step_settings import StepSettings
from trainprint.recorder.watches.unregistered import UnregisteredWatch
from trainprint.recorder.watches.values import is_due


class Watches:
    def __init__(self, facts: Facts, plan: Plan, *, has_users_loop: bool) -> None:
        self._facts = facts
        self.settings = StepSettings() if has_users_loop else None
        """A built-in workload's follow from its own settings."""
        # A built-in workload is timed, and its rerun finds the first NaN at no cost to a sound run.
        is_watched = has_users_loop and plan.every == 1 and "weight" in plan.kinds
        self.nonfinite = NonfiniteWatch(facts) if is_watched else None
        self._samples = SampleWatch() if has_users_loop and plan.every == 1 and "input" in plan.kinds else None
        self._unregistered, self._rates = UnregisteredWatch(facts), RateWatch(facts)
        self.loaders, self.renewal = LoaderWatch(facts), RenewalWatch(facts)
        self.optimizers, self.parameters, self.modes = OptimizerWatch(facts), ParameterWatch(facts), ModeWatch(facts)

    def see_input(self, name: str, tensor: torch.Tensor) -> None:
        for watch in (self.nonfinite, self._samples):
            if watch:
                watch.see_input(name, tensor)

    def backward_begins(self, step: int, models: Collection[Model]) -> None:
        self.loaders.backward_passes += 1
        due = is_due(self.loaders.backward_passes)
        with unobserved():
            self.modes.backward_begins(models, is_due=due)
            self.optimizers.backward_begins()
            if due:
                self.parameters.backward_begins(step, models)
            if self.nonfinite:
                self.nonfinite.backward_begins(step, models)

    def backward_ends(self, step: int, models: Collection[Model]) -> None:
        if is_due(self.loaders.backward_passes):
            with unobserved():
                self.optimizers.backward_ends(step, models)
                self._find_sharding(models)

    def see_gradients(self, step: int, optimizer: Optimizer, named: Named) -> None:
        self.optimizers.see_gradients(step, optimizer, named)
        self.modes.see_gradients(step, named)
        if self.settings:
            self.settings.see_modes(self.modes.in_eval)
            with unobserved():
                self.settings.see_optimizer(optimizer)

    def optimizer_ends(self, step: int, optimizer: Optimizer, models: Collection[Model], is_skipped: bool) -> None:
        with unobserved():
            self.optimizers.optimizer_ends(optimizer, models, is_skipped=is_skipped)
            self._rates.see_optimizer(step, optimizer)
            if self.nonfinite:
                self.nonfinite.optimizer_ends(self.optimizers.parameters_of(optimizer))

    def step_ends(self, step: int, models: Collection[Model]) -> Callable[[float | None], dict[str, str]]:
        """Return what is left to do once the step's loss is known. It gives the rows of the step's settings."""
        self.renewal.step_ends()
        with unobserved():
            self._unregistered.step_ends(step, models, self.optimizers.held_ids)
        see_loss = self.nonfinite.step_ends(step) if self.nonfinite else None
        changes = self.settings.take_changes() if self.settings else {}
        read_samples = self._samples.take_step() if self._samples else dict

        def finish(loss: float | None) -> dict[str, str]:
            if see_loss:
                see_loss(loss)
            return changes | read_samples()

        return finish

    def step_breaks_off(self, step: int) -> None:
        if self.nonfinite:
            self.nonfinite.step_ends(step)(None)

    def close(self) -> None:
        self.loaders.close()
        self.renewal.close()

    def _find_sharding(self, models: Collection[Model]) -> None:
        """FSDP2's ranks lie along the first dimension of a mesh. Those of tensor parallelism rightly share a batch."""
        if self.loaders.backward_passes > 1:
            return
        sharded = (each for model in models for _, each in model.modules() if torch_internals.is_fully_sharded(each))
        for parameter in (each for module in sharded for each in module.parameters()):
            if (mesh := getattr(parameter, "device_mesh", None)) and (place := mesh.get_coordinate()) is not None:
                self._facts["sharded_over"] = mesh.mesh[(slice(None), *place[1:])].tolist()
                return
