"""Adam for models with both dense and sparse gradients. torch's Adam and SparseAdam each refuse one kind."""

import math
from collections.abc import Iterable
from typing import Any

import torch


class LazyAdam(torch.optim.Optimizer):
    """A sparse gradient updates its own rows and their moments, and leaves all other rows as they are."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            zeros = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state.update(step=torch.zeros(()), **zeros)
        state["step"] += 1
        step, tensors = int(state["step"]), (parameter, state["exp_avg"], state["exp_avg_sq"])
        if not gradient.is_sparse:
            _adam(tensors, gradient, step, group)
            return
        gradient = gradient.coalesce()
        rows = gradient.indices()[0]
        touched = tuple(tensor.index_select(0, rows) for tensor in tensors)
        _adam(touched, gradient.values(), step, group)
        for tensor, updated in zip(tensors, touched, strict=True):
            tensor.index_copy_(0, rows, updated)


def _adam(tensors: tuple[torch.Tensor, ...], gradient: torch.Tensor, step: int, group: dict[str, Any]) -> None:
    weight, mean, square = tensors
    beta1, beta2 = group["betas"]
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    spread = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
    weight.addcdiv_(mean, spread, value=-group["lr"] / (1 - beta1**step))
