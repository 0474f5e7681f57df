"""Reads the platform from inside the training process."""

import functools
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from trainprint.core.nccl import imposed_defaults
from trainprint.core.places import Device
from trainprint.core.plan import NUMERIC_VARIABLES
from trainprint.recorder.nccl_fields import nccl_version, reduction_fields
from trainprint.recorder.sources import Sources

_MODEL_LIBRARIES = ("transformers", "torchao")


class PlatformReader:
    """Describes the platform of a built-in workload, a script or a user's loop. core/platform.py lists the fields."""

    def __init__(
        self,
        own_fields: Callable[[], Mapping[str, Any]] = dict,
        sources: Sources | None = None,
        *,
        has_users_loop: bool = True,
    ) -> None:
        """`sources` is given where the user's code runs. If the loop is theirs too, it adds to the platform."""
        self._own_fields, self._sources, self.has_users_loop = own_fields, sources, has_users_loop
        self._optimizer_fields: dict[str, Any] = {}
        self.context: dict[str, Any] = {}
        """The fields of a `Context` that were found when the platform was last read."""

    def read(self, device: torch.device, optimizers: Sequence[Optimizer], ranks: int) -> dict[str, Any]:
        uses_nccl = device.type == "cuda" and ranks > 1
        fields = _machine_fields(device) | numeric_variables(uses_nccl=uses_nccl)
        if uses_nccl:
            fields |= reduction_fields()
        if uses_nccl and self.has_users_loop:
            # Such a run may hold only some of the job's ranks, so its layout does not show this.
            fields["ranks_per_host"] = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_TASKS_PER_NODE")
        return fields | self.of_training(optimizers)

    def of_training(self, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
        """Return the fields that can grow while the training runs, as it imports modules and opens files."""
        if self._sources is None:
            return dict(self._own_fields())
        fields, context = self._sources.describe()
        self.context = {name: found for name, found in context.to_json().items() if name != "relaxed_flags"}
        if self.has_users_loop:
            self.see_optimizers(optimizers)
            return {**self._own_fields(), **self._optimizer_fields, **fields}
        return dict(self._own_fields())

    def see_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Keep their settings as they are when first seen. A script may take its hyperparameters from anywhere."""
        if optimizers and not self._optimizer_fields:
            self._optimizer_fields = _optimizer_fields(optimizers)


def _machine_fields(device: torch.device) -> dict[str, Any]:
    backends: Any = torch.backends
    fields = {
        "device_type": device.type,
        "device_model": describe_device(device).model,
        "cpu_vendor": _cpu_vendor(),
        "cpu_capability": backends.cpu.get_cpu_capability(),
        "python": platform.python_version(),
        "libc": "-".join(platform.libc_ver()),
        "torch": str(torch.__version__),
        "mkldnn_enabled": backends.mkldnn.enabled,
        "mkldnn_fp32_precision": backends.mkldnn.matmul.fp32_precision,
    }
    fields |= {name: sys.modules[name].__version__ for name in _MODEL_LIBRARIES if name in sys.modules}
    if device.type == "cuda":
        fields |= _cuda_fields()
    elif device.type != "cpu":
        fields[device.type] = getattr(torch.version, device.type, None)
    return fields


def numeric_variables(*, uses_nccl: bool) -> dict[str, str | None]:
    unused = [] if uses_nccl else imposed_defaults()
    return {name: None if name in unused else os.environ.get(name) for name in NUMERIC_VARIABLES}


def _optimizer_fields(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    described = [
        f"{type(optimizer).__name__}({', '.join(_plain_settings(group))})"
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]
    return {"optimizer": "; ".join(dict.fromkeys(described))}


def _plain_settings(group: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in group.items() if isinstance(value, float | int | tuple) and value]


def _cuda_fields() -> dict[str, Any]:
    backends: Any = torch.backends
    return {
        "cuda": torch.version.cuda or torch.version.hip,
        "cudnn": backends.cudnn.version(),
        "cublas": _cublas_version(),
        "nccl": nccl_version(),
        "driver": _driver_version(),
        "matmul_fp32_precision": backends.cuda.matmul.fp32_precision,
        "cudnn_fp32_precision": backends.cudnn.conv.fp32_precision,
        "fp16_accumulation": backends.cuda.matmul.allow_fp16_accumulation,
        "cudnn_benchmark": backends.cudnn.benchmark,
        "fp16_reduced_precision_reduction": backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduced_precision_reduction": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    }


@functools.cache
def _cublas_version() -> str | None:
    """Return the wheel's version, or else the name of the library that is loaded, which ends in its version."""
    for name in ("nvidia-cublas", "nvidia-cublas-cu12"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return _search("/proc/self/maps", r"/lib(?:cublas|rocblas)\.so\.([\d.]+)")


def _driver_version() -> str | None:
    return _search("/proc/driver/nvidia/version", r"\s(\d+\.\d+(?:\.\d+)?)\s") or _search(
        "/sys/module/amdgpu/version", r"(\S+)"
    )


@functools.cache
def _cpu_vendor() -> str:
    return _search("/proc/cpuinfo", r"(?:vendor_id|CPU implementer)\s*:\s*(\S+)") or platform.machine()


def _search(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return found[1] if found else None


def describe_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device("cpu", _cpu_model())
    read_properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    properties = read_properties(device) if read_properties else None
    uuid = getattr(properties, "uuid", None)
    address: list[Any] = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    pci = None if None in address else "{:04x}:{:02x}:{:02x}.0".format(*address)
    return Device(str(device), getattr(properties, "name", None), None if uuid is None else str(uuid), pci)


def _cpu_model() -> str | None:
    named = _search("/proc/cpuinfo", r"(?m)^model name\s*:\s*(.+)$")
    return named.strip() if named else platform.processor() or platform.machine() or None
