"""Runs an unedited training in fp64: whatever would make a narrower floating-point tensor makes a wide one.

This works below autograd, so it also reaches backward passes, recomputation and the optimizer. Autocast leaves fp64
alone. Compiled code runs eagerly, which shows its modules' outputs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from trainprint.recorder.names import Named
from trainprint.recorder.operator_roles import roles_of
from trainprint.sketches.draws import draw_normal, draw_uniform

_aten = torch.ops.aten
_WIDER = {
    dtype: torch.complex128 if dtype.is_complex else torch.float64
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
    and (dtype.is_floating_point or dtype.is_complex)
    and dtype not in (torch.float64, torch.complex128)
}
_PLAIN = (torch.Tensor, nn.Parameter)
_FACTORIES = {_aten.rand: draw_uniform, _aten.randn: draw_normal}
_FACTORIES_LIKE = {_aten.rand_like: draw_uniform, _aten.randn_like: draw_normal}
# Loss scaling insists on an fp32 scale, which is a power of two and so loses nothing.
_SCALER_METHODS = ("_lazy_init_scale_growth_tracker", "unscale_", "update")


def promote_process() -> None:
    """Promote everything that this process does from now on. It cannot be undone."""
    torch.set_default_dtype(torch.float64)
    torch.set_default_dtype = lambda dtype: None
    torch.compiler.set_stance("force_eager")
    rebuild = torch._utils._rebuild_tensor
    torch._utils._rebuild_tensor = lambda *args: _widened(_unpromoted(rebuild)(*args))
    for name in _SCALER_METHODS:
        setattr(torch.amp.GradScaler, name, _unpromoted(getattr(torch.amp.GradScaler, name)))
    module_hooks.register_module_parameter_registration_hook(lambda _, name, tensor: widen_in_place([(name, tensor)]))
    _keep_narrow_limits()
    _Promotion().__enter__()  # type: ignore[no-untyped-call]


def _keep_narrow_limits() -> None:
    """An epsilon that is taken from a tensor's dtype is part of the computation, so it must not shrink with fp64."""
    finfo, rms_norm = torch.finfo, torch.rms_norm

    def narrow_finfo(dtype: torch.dtype = torch.float32) -> torch.finfo:
        return finfo(torch.float32 if dtype is torch.float64 else dtype)

    def narrow_rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        return rms_norm(input, normalized_shape, weight, finfo(torch.float32).eps if eps is None else eps)

    torch.finfo, torch.rms_norm = narrow_finfo, narrow_rms_norm  # type: ignore[assignment, misc]


def widen_in_place(named: Named) -> None:
    """Widen weights that were mapped from a file, and so never went through an operator."""
    for _, tensor in named:
        if type(tensor) in _PLAIN and tensor.dtype in _WIDER:
            tensor.data = tensor.data.to(_WIDER[tensor.dtype])


class _Promotion(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:
            return _widened(args[0])
        if func is _aten.view.dtype:
            _refuse_bit_tricks(*args)
        if func.is_view or _must_stay_narrow(func, args, kwargs):
            return func(*args, **kwargs)
        args, kwargs = _widened(args), {name: _widened(value) for name, value in kwargs.items()}
        if roles_of(func).random and (drawn := _draw(func, args, kwargs)) is not None:
            return drawn
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _must_stay_narrow(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Say whether the operator writes into a narrow tensor, or makes one to hold bytes that were read from a file."""
    if func is _aten.empty.memory_format:
        return list(args[0]) == [0]
    roles = roles_of(func)
    if roles.skipped and func.namespace != "aten":
        return True
    written = roles.written(args, kwargs, None) if roles.mutated else ()
    return any(isinstance(each, torch.Tensor) and each.dtype in _WIDER for each in written)


def _refuse_bit_tricks(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype is torch.float64 and dtype.itemsize in (2, 4):
        raise TypeError(f"the code reads the bits of floating-point numbers as {dtype}")


def _draw(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Run a uniform or normal sampler, or return None for any other."""
    kind, options = func.overloadpacket, dict(kwargs)
    generator = options.pop("generator", None)
    if "out" in options or "names" in options:
        return None
    if kind in _FACTORIES:
        target, draw = _aten.empty.memory_format(args[0], **options), _FACTORIES[kind]
    elif kind in _FACTORIES_LIKE:
        target, draw = _aten.empty_like.default(args[0], **options), _FACTORIES_LIKE[kind]
    elif kind in (_aten.uniform_, _aten.normal_):
        target, draw = args[0], draw_uniform if kind is _aten.uniform_ else draw_normal
    else:
        return None
    if type(target) not in _PLAIN or target.dtype is not torch.float64 or target.is_meta:
        return None
    given = args[1:] if kind in (_aten.uniform_, _aten.normal_) else []
    start, second = list(given) + [0.0, 1.0][len(given) :]
    spread = second - start if draw is draw_uniform else second
    drawn: torch.Tensor = target.copy_(draw(target, generator).mul_(spread).add_(start))
    return drawn


def _unpromoted(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call
