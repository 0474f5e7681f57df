"""Keeps the guard's dispatch mode on torch's stack from one optimizer step to the next, across users' `with` blocks."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
SENSITIVE_OPERATORS = frozenset(
    {
        *(aten.prod.default, aten.prod.dim_int, aten.cumprod.default, aten.cumprod_.default),
        *(aten.min.default, aten.max.default, aten.median.default, aten.nanmedian.default),
        *(aten.masked_fill.Tensor, aten.masked_fill_.Tensor),
    }
)
"""torch differentiates these by another formula, with other bits, while any dispatch mode is active."""


def push(mode: TorchDispatchMode) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def remove(mode: TorchDispatchMode) -> bool:
    """Take the mode out, wherever it stands. Say whether it was on this thread's stack."""
    stack = [torch._C._get_dispatch_stack_at(place) for place in range(torch._C._len_torch_dispatch_stack())]
    if not any(each is mode for each in stack):
        return False
    above = []
    while (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
        above.append(top)
    for each in reversed(above):
        push(each)
    return True


def exit_around(original: Any, own_type: type[TorchDispatchMode]) -> Any:
    """Wrap `TorchDispatchMode.__exit__`, which pops the top mode, though that may now be the guard's."""

    @functools.wraps(original)
    def __exit__(mode: TorchDispatchMode, *error: Any) -> Any:
        length = torch._C._len_torch_dispatch_stack()
        top = torch._C._get_dispatch_stack_at(length - 1) if length else None
        if not isinstance(top, own_type):
            return original(mode, *error)
        remove(top)
        try:
            return original(mode, *error)
        finally:
            push(top)

    return __exit__


def hide_from_backward(mode: TorchDispatchMode, result: torch.Tensor) -> None:
    """Have the result's autograd node run without the mode. The engine puts the stack back after each node."""

    def leave(_: object) -> None:
        remove(mode)

    if result.grad_fn is not None:
        result.grad_fn.register_prehook(leave)
