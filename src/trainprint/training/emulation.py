"""Low-precision matrix products and convolutions on hardware that has no fast path for them.

The operands are rounded to the format, multiplied and summed in fp32, and the result is rounded to its own type, as
tensor cores do. On a CPU without bf16 instructions this is many times faster than torch's own bf16 kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
# The positions of the two factors, or for a convolution's backward pass of all three.
_FACTORS = {
    _aten.mm.default: (0, 1),
    _aten.bmm.default: (0, 1),
    _aten.addmm.default: (1, 2),
    _aten.baddbmm.default: (1, 2),
    _aten.convolution.default: (0, 1),
    _aten.convolution_backward.default: (0, 1, 2),
}
_HALF_TYPES = (torch.bfloat16, torch.float16)
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def round_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps 10 of fp32's 23 fraction bits, rounding to the nearest and a tie away from zero, as CUDA does."""
    rounded = ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, rounded)


class Products(TorchDispatchMode):
    """Intercepts every matrix product, forward and backward, to count those in FP8 and emulate the chosen formats."""

    def __init__(self, *, tf32: bool = False, half: bool = False, fp8: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tf32, self.half, self.fp8 = tf32, half, fp8
        self.fp8_count = 0
        self._libraries = _enabled_libraries()

    @contextmanager
    def active(self) -> Iterator[None]:
        # oneDNN and cuDNN run a whole recurrent layer as one operator. Without them its products come through here.
        with _libraries_enabled((False, False) if self.tf32 or self.half else self._libraries), self:
            yield

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            # torchao's tensors unwrap themselves, and the product of their contents then comes through here.
            return NotImplemented
        if func is _aten._scaled_mm.default and args[0].dtype in _FP8_TYPES and args[1].dtype in _FP8_TYPES:
            self.fp8_count += 1
            if self.fp8:
                return _scaled_product(*args, **kwargs)
        if func in _FACTORS:
            with _libraries_enabled(self._libraries):
                return self._multiply(func, args, kwargs)
        if torch.is_inference_mode_enabled():
            # Without autograd, `linear` and its like arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return func(*args, **kwargs)

    def _multiply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        dtype = args[0].dtype
        if self.tf32 and dtype == torch.float32:
            args = [round_to_tf32(arg) if index in _FACTORS[func] else arg for index, arg in enumerate(args)]
        elif self.half and dtype in _HALF_TYPES:
            result = func(*(_cast(arg, torch.float32) for arg in args), **kwargs)
            return tuple(_cast(part, dtype) for part in result) if isinstance(result, tuple) else result.to(dtype)
        return func(*args, **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) else value


def _scaled_product(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    result_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    assert out_dtype is not None and result_scale is None, "torchao asks for no FP8 results"
    product = torch.mm(left.float(), right.float()).mul_(left_scale * right_scale)
    return (product if bias is None else product + bias).to(out_dtype)


def _enabled_libraries() -> tuple[Any, Any]:
    return torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled


@contextmanager
def _libraries_enabled(flags: tuple[Any, Any]) -> Iterator[None]:
    before = _enabled_libraries()
    torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = flags
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = before
