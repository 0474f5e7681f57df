"""What the probe knows of a device: its family, and the number formats that it has."""

import platform
from typing import Any

import torch

from trainprint.probe.problem import Case, Format
from trainprint.probe.wrong_answers import Kind

PROVEN_FAMILIES = {
    "x86_64 CPU": "AMD EPYC, torch 2.13",
    "x86_64 CPU collectives": "gloo, torch 2.13",
}
"""Where the probe has passed on real hardware. Elsewhere, a steady error may be the probe's own, and drains nothing."""

_FIRST_CUDA_CAPABILITY = {"tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9)}
_ROCM_ARCHITECTURES = {"tf32": ("gfx94",), "fp8": ("gfx94", "gfx95", "gfx12")}


def family_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU"
    if device.type != "cuda":
        return device.type
    if torch.version.hip:
        return f"AMD {_rocm_architecture(device)}"
    return "NVIDIA sm_{}{}".format(*torch.cuda.get_device_capability(device))


def why_not_a_fault(kind: Kind, case: Case, device: torch.device) -> str | None:
    """Return why an error of this kind does not show that the hardware is faulty, or None if it does."""
    if kind is Kind.ROUNDING:
        return (
            "A library may be computing in a narrower format than was asked for. "
            "Look for a setting such as NVIDIA_TF32_OVERRIDE or ONEDNN_DEFAULT_FPMATH_MODE, and probe a like node."
        )
    family = family_of(device) + (" collectives" if case.executions else "")
    if kind is Kind.STEADY and family not in PROVEN_FAMILIES:
        return (
            f"The probe has not yet passed on real hardware of this family ({family}), so every such device may give "
            "this answer. Probe a like node."
        )
    return None


def why_unsupported(format_name: str, device: torch.device) -> str | None:
    if device.type != "cuda":
        lacks = format_name == "tf32" or (format_name == "fp8" and device.type != "cpu")
    elif torch.version.hip:
        lacks = not _rocm_architecture(device).startswith(_ROCM_ARCHITECTURES.get(format_name, ""))
    else:
        lacks = torch.cuda.get_device_capability(device) < _FIRST_CUDA_CAPABILITY.get(format_name, (0, 0))
    return f"the device has no {format_name}" if lacks else None


def fp8_formats(device: torch.device) -> tuple[Format, Format]:
    if device.type == "cuda" and torch.version.hip and _rocm_architecture(device).startswith("gfx94"):
        return Format("fp8", torch.float8_e4m3fnuz, 4), Format("fp8", torch.float8_e5m2fnuz, 3)
    return Format("fp8", torch.float8_e4m3fn, 4), Format("fp8", torch.float8_e5m2, 3)


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that torch could still take on an accelerator, or None if the device does not say."""
    module: Any = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


def _rocm_architecture(device: torch.device) -> str:
    name: str = torch.cuda.get_device_properties(device).gcnArchName
    return name.partition(":")[0]
