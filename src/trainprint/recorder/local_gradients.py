"""Each rank's gradients before the reduction, after which all ranks share one rank's damage."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from trainprint.recorder import torch_internals
from trainprint.recorder.names import Model, Named
from trainprint.recorder.recorder import Recorder


class LocalGradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._models: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._parameters: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._handles: list[RemovableHandle] = []

    def watch(self, model: Model) -> None:
        """Hook the model's parameters. Call this at a forward pass, so that these hooks run before DDP's own."""
        if self._recorder.summary.world_size == 1 or model in self._models:
            return
        self._models[model] = True
        self._hook(model.parameters())
        for _, module in model.scan():
            if torch_internals.is_fully_sharded(module):
                self._handles.append(module.register_forward_pre_hook(self._once_unsharded(model)))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _once_unsharded(self, model: Model) -> Callable[[nn.Module, Any], None]:
        """Return a hook for FSDP2, whose whole parameters exist only in a forward pass."""
        done = False

        def hook(module: nn.Module, args: Any) -> None:
            nonlocal done
            if not done and not torch.compiler.is_compiling():
                done = True
                self._hook(model.parameters())

        return hook

    def _hook(self, named: Named) -> None:
        for name, parameter in named:
            is_whole = type(parameter) is nn.Parameter
            if is_whole and parameter.requires_grad and parameter not in self._parameters:
                self._parameters[parameter] = True
                self._handles.append(parameter.register_post_accumulate_grad_hook(partial(self._accumulated, name)))

    @torch_internals.never_compiled(callees=True)
    def _accumulated(self, name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None and not self._recorder.is_capturing:
            self._recorder.add("local_gradient", name, parameter.grad)
