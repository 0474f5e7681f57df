"""What a CUDA graph holds of a training. Captured work does not run, and a replay calls no Python."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder import torch_internals
from trainprint.recorder.names import Named
from trainprint.recorder.nesting import named_arguments


@dataclass
class Capture:
    """It keeps the tensors alive, so that the graph gives their memory to no other and each replay refills them."""

    inputs: Named = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    optimizers: dict[Optimizer, None] = field(default_factory=dict)

    def see_model_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inputs += [pair for pair in named_arguments(name, args, kwargs) if pair[1].grad_fn is None]

    def see_backward(self, losses: list[torch.Tensor]) -> None:
        targets = [target for loss in losses for target in torch_internals.loss_targets(loss)]
        self.inputs += [("target", target) for target in targets if target.grad_fn is None]
        with unobserved():
            self.losses += [loss.detach() for loss in losses]


def graph_classes() -> list[type]:
    found = (getattr(torch.cuda, "CUDAGraph", None), getattr(torch.xpu, "XPUGraph", None))
    return [each for each in (*found, getattr(torch.accelerator, "Graph", None)) if each is not None]
