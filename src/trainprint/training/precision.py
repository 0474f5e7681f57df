"""How a precision plugs into the training loop. Weights and optimizer state are fp32 in every one."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import version
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from trainprint.core.errors import EvidenceError, UsageError
from trainprint.digests.logical_bytes import unobserved
from trainprint.recorder.nesting import tensors_in
from trainprint.training.emulation import Products

_AUTOCAST_TYPES = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
_FIRST_CUDA_CAPABILITY = {"tf32": (8, 0), "bf16": (8, 0), "fp16": (5, 3), "fp8": (8, 9)}
_ROCM_ARCHITECTURES = {"tf32": ("gfx94",), "fp8": ("gfx94", "gfx95", "gfx12")}
_FP8_ALIGNMENT = 16
_PRODUCT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


class Precision:
    def __init__(self, name: str, device: torch.device, emulated: list[str]) -> None:
        self.name, self._device, self._emulated = name, device, emulated
        self.scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")
        half = "bf16" in emulated or "fp16" in emulated
        self._products = Products(tf32="tf32" in emulated, half=half, fp8="fp8" in emulated)
        self._outputs: set[tuple[type, torch.dtype]] = set()
        """The class of each module of the first forward pass, with the dtype of its output."""
        self._avoids_cudnn = False

    def prepare(self, model: nn.Module) -> nn.Module:
        """Return the model to train. It has the same parameters under the same names."""
        if self._device.type == "cuda" and _AUTOCAST_TYPES[self.name] is torch.bfloat16:
            for module in model.modules():
                if isinstance(module, nn.RNNBase):
                    _keep_from_cudnn(module)
                    self._avoids_cudnn = True
        return model

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context for the forward pass and the loss."""
        dtype = _AUTOCAST_TYPES[self.name]
        if dtype is None:
            return nullcontext()
        return torch.autocast(self._device.type, dtype) if self._outputs else self._noting_outputs(dtype)

    def scope(self) -> AbstractContextManager[Any]:
        """Return the context for a whole step, in training and in evaluation."""
        return self._products.active() if self._emulated else nullcontext()

    def verify(self) -> None:
        """Runs after the first step, and raises `EvidenceError` if that did not use this precision."""
        if problem := self._problem():
            raise EvidenceError(f"precision={self.name}, but {problem}, so the run says nothing about {self.name}.")

    def platform(self) -> dict[str, str]:
        path = f"emulated {' and '.join(self._emulated)}" if self._emulated else "native"
        return {"precision_path": f"{path}, with recurrent layers outside cuDNN" if self._avoids_cudnn else path}

    def _problem(self) -> str | None:
        if wanted := _AUTOCAST_TYPES[self.name]:
            products = [(kind, dtype) for kind, dtype in self._outputs if issubclass(kind, _PRODUCT_LAYERS)]
            for kind, dtype in products:
                if dtype.itemsize == wanted.itemsize and dtype is not wanted:
                    return f"{kind.__name__} computed in {dtype}"
            has_plain_product = any(not issubclass(kind, nn.RNNBase) for kind, _ in products)
            if has_plain_product and all(dtype is not wanted for _, dtype in self._outputs):
                return f"no layer computed in {wanted}"
        elif self._device.type == "cuda" and not self._emulated:
            uses_tf32 = _multiplies_in_tf32(self._device)
            if uses_tf32 != (self.name == "tf32"):
                return (
                    f"matrix products {'use' if uses_tf32 else 'do not use'} TF32 (look at NVIDIA_TF32_OVERRIDE and "
                    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE)"
                )
        return None

    @contextmanager
    def _noting_outputs(self, dtype: torch.dtype) -> Iterator[None]:
        """Watch modules, and not operators: under a dispatch mode torch takes some paths that round differently."""

        def note(module: nn.Module, args: Any, output: Any) -> None:
            for _, tensor in islice(tensors_in(output), 1):
                self._outputs.add((type(module), tensor.dtype))

        with register_module_forward_hook(note), torch.autocast(self._device.type, dtype):
            yield


class Fp8Precision(Precision):
    """Linear layers multiply in FP8, scaled tensor by tensor; all else is bf16."""

    _is_verified = False

    def prepare(self, model: nn.Module) -> nn.Module:
        if not any(map(_takes_fp8, model.modules())):
            raise UsageError(
                f"precision=fp8 needs a linear layer whose sizes are multiples of {_FP8_ALIGNMENT}, "
                "and this model has none. Use precision=bf16."
            )
        # On import, torchao warns about compiled kernels that training does not use.
        logging.getLogger("torchao").setLevel(logging.ERROR)
        try:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        except ImportError as error:
            raise UsageError(f"precision=fp8 needs torchao ({error}). Run: pip install 'trainprint[fp8]'") from error
        converted: nn.Module = convert_to_float8_training(
            model, module_filter_fn=lambda module, _: _takes_fp8(module), config=Float8LinearConfig(pad_inner_dim=True)
        )
        return super().prepare(converted)

    def scope(self) -> AbstractContextManager[Any]:
        return super().scope() if self._is_verified else self._products.active()

    def verify(self) -> None:
        if not self._products.fp8_count:
            raise EvidenceError("precision=fp8, but the step dispatched no FP8 product, so it says nothing about FP8.")
        super().verify()
        self._is_verified = True

    def platform(self) -> dict[str, str]:
        try:
            return super().platform() | {"torchao": version("torchao")}
        except ImportError:
            return super().platform()


def build_precision(name: str, device: torch.device, *, emulate: bool = False) -> Precision:
    """Build a precision, and set torch's TF32 flags for it. `emulate` forces the emulation on any hardware."""
    if name not in _AUTOCAST_TYPES:
        raise UsageError(f"Unknown precision '{name}'. The known ones are {', '.join(_AUTOCAST_TYPES)}.")
    formats = {"fp32": [], "fp8": ["fp8", "bf16"]}.get(name, [name])
    emulated = [kind for kind in formats if emulate or not _has_fast_path(kind, device)]
    # cuDNN uses TF32 unless told not to.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = name == "tf32" and not emulated
    return (Fp8Precision if name == "fp8" else Precision)(name, device, emulated)


def _keep_from_cudnn(layer: nn.RNNBase) -> None:
    """Autocast gives cuDNN's recurrent layers fp16, whichever dtype it was asked for."""
    was_enabled = torch.backends.cudnn.enabled

    def turn_off(*_: Any) -> None:
        nonlocal was_enabled
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False

    def restore(*_: Any) -> None:
        torch.backends.cudnn.enabled = was_enabled

    layer.register_forward_pre_hook(turn_off)
    layer.register_forward_hook(restore, always_call=True)


def _multiplies_in_tf32(device: torch.device) -> bool:
    """Multiply by a number that fp32 holds and TF32 does not. The product is large enough for the tensor cores."""
    size, number = 512, 1 + 2**-12
    with unobserved():
        product = torch.full((size, size), number, device=device) @ torch.eye(size, device=device)
        return product[0, 0].item() != number


def _takes_fp8(module: nn.Module) -> bool:
    return type(module) is nn.Linear and not any(size % _FP8_ALIGNMENT for size in module.weight.shape)


def _has_fast_path(kind: str, device: torch.device) -> bool:
    if device.type == "cpu":
        return kind == "bf16" and _cpu_has_bf16()
    if device.type != "cuda":
        return kind in ("bf16", "fp16")
    if torch.version.hip:
        architecture: str = torch.cuda.get_device_properties(device).gcnArchName
        return architecture.startswith(_ROCM_ARCHITECTURES.get(kind, ""))
    return torch.cuda.get_device_capability(device) >= _FIRST_CUDA_CAPABILITY[kind]


def _cpu_has_bf16() -> bool:
    # oneDNN also claims bf16 on AVX-512 without the instructions, and denies it where ONEDNN_MAX_CPU_ISA hides them.
    has_instructions = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
