"""The hooks that only a script needs. Nothing tells the recorder what a script holds, or when its steps end."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from trainprint.recorder import torch_internals
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.manual_updates import ManualUpdates
from trainprint.recorder.names import Model
from trainprint.recorder.other_models import OtherModels
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.replication import Replication
from trainprint.recorder.torch_internals import never_compiled


class ScriptHooks(Hooks):
    def __init__(self, recorder: Recorder, after_step: Callable[[], None]) -> None:
        super().__init__(recorder, self._step_ended)
        self._then = after_step
        self.other_models, self._replication = OtherModels(), Replication()
        self._models_at_last_step: list[Model] = []
        """These keep their tensors alive, since a script's models are often gone by the time that it exits."""
        self._replicated: set[Model] = set()
        self._manual_updates: ManualUpdates | None = ManualUpdates()
        """It is dropped at the first optimizer step."""
        self._has_optimizer = False
        self._is_converting = False

    def install(self) -> None:
        super().install()
        self._call_after(nn.Module, "__init__", self.other_models.see)
        # A deep copy or an unpickled module is never initialised.
        self._call_after(nn.Module, "__setstate__", self.other_models.see)
        self._undo.callback(register_module_parameter_registration_hook(self.other_models.see_parameter).remove)
        self._undo.callback(register_module_parameter_registration_hook(self._see_parameter).remove)
        self._wrap(nn.Module, torch_internals.CONVERTING_METHOD, self._convert)
        self._call_after(nn.parallel.DistributedDataParallel, "__init__", self._replication.see_wrapper)
        self._call_after(Optimizer, "__init__", self._see_optimizer)

    def finish(self) -> None:
        """Record what the script did after its last step. Call this when it ends in order."""
        if self._manual_updates and self._manual_updates.take_update():
            if self._has_optimizer:
                self._recorder.note("The weights changed, but no optimizer stepped, so the whole training is one step.")
            self._end_manual_step(self._manual_updates, is_last=True)
        self._recorder.add_final_state([*self._models_at_last_step, *self.other_models.alive()])

    def _call_after(self, owner: type, name: str, callback: Callable[[Any], None]) -> None:
        def wrap(original: Any) -> Any:
            @functools.wraps(original)
            def call(instance: Any, /, *args: Any, **kwargs: Any) -> None:
                original(instance, *args, **kwargs)
                if not torch.compiler.is_compiling():
                    _call_uncompiled(callback, instance)

            return call

        self._wrap(owner, name, wrap)

    def _see_optimizer(self, optimizer: Optimizer) -> None:
        self._has_optimizer = True
        self._recorder.watches.optimizers.see_optimizer(optimizer)

    def _see_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if self.active and not torch.compiler.is_compiling():
            _call_uncompiled(self._recorder.watches.parameters.see_parameter, module, name, parameter)

    def _convert(self, original: Any) -> Any:
        """Look for tied weights before a model is moved or cast, which is what unties them."""

        @functools.wraps(original)
        def convert(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_converting or not self.active or torch.compiler.is_compiling():
                return original(module, *args, **kwargs)
            _call_uncompiled(self._recorder.watches.parameters.find_ties, module)
            self._is_converting = True
            try:
                return original(module, *args, **kwargs)
            finally:
                self._is_converting = False

        return convert

    def _step_ended(self) -> None:
        self._manual_updates = None
        self._after_any_step()
        self._then()

    def _after_any_step(self) -> None:
        recorder = self._recorder
        trained = [model for model in recorder.models.known if model.trained]
        self._models_at_last_step = [*trained, *self.other_models.alive()]
        if recorder.summary.world_size > 1 and not self._replicated.issuperset(trained):
            self._replicated.update(trained)
            self._replication.add([pair for model in trained for pair in model.parameters()])
            recorder.summary.replicas = self._replication.to_json()
            recorder.save_summary()

    def _work_begins(self) -> None:
        # Beside an optimizer, a change of the weights may be part of one of its steps, as in SAM.
        if self._manual_updates and not self._has_optimizer and self._manual_updates.take_update():
            self._end_manual_step(self._manual_updates, is_last=False)

    def _backward_begins(self, losses: list[torch.Tensor]) -> None:
        self._work_begins()
        if self._manual_updates and not (self._has_optimizer and self._manual_updates.is_pending):
            self._manual_updates.find_weights(losses)

    def _backward_ends(self) -> None:
        updates = self._manual_updates
        if updates and not self._has_optimizer:
            self._recorder.hold_gradients(cast(Optimizer, updates))
        if updates and not (self._has_optimizer and updates.is_pending):
            updates.await_update()

    def _end_manual_step(self, updates: ManualUpdates, *, is_last: bool) -> None:
        self._recorder.end_manual_step(cast(Optimizer, updates))
        self._after_any_step()
        if not is_last:
            self._then()


@never_compiled(callees=True)
def _call_uncompiled(callback: Callable[..., None], *args: Any) -> None:
    callback(*args)
