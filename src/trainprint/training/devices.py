"""Chooses the device to train on."""

import os
import re
from pathlib import Path

import torch

from trainprint.core.errors import DeviceFaultError, DeviceUnusableError, UsageError

PCI_DEVICES = Path("/sys/bus/pci/devices")

_NVIDIA, _AMD, _INTEL = "0x10de", "0x1002", "0x8086"
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"
_HARDWARE_ERROR = re.compile(r"uncorrectable (ECC|NVLink) error")
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def select_device(setting: str, local_rank: int = 0) -> torch.device:
    """Choose a device, check that it works and make it current. Without an index, a rank takes its local rank's."""
    parts = re.fullmatch(r"([a-z_]+)(?::(\d{1,4}))?", setting)
    if parts is None or (parts[1] == "auto" and parts[2]):
        raise UsageError(f"device={setting} is not a device. Use auto, cpu, cuda or cuda:N.")
    kind, index = parts[1], local_rank if parts[2] is None else int(parts[2])
    if kind == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        if kind in ("auto", "cuda", accelerator and accelerator.type):
            _require_no_unreachable_gpu(accelerator)
        if kind == "auto":
            return torch.device("cpu")
        raise UsageError(f"device={setting}, but torch {torch.__version__} finds no accelerator here. Use device=cpu.")
    if kind not in ("auto", accelerator.type):
        raise UsageError(f"device={setting}, but the accelerator here is {accelerator.type}.")
    count = torch.accelerator.device_count()
    # srun --gpus-per-task shows each task its own card alone.
    if parts[2] is None and count == 1 and "SLURM_PROCID" in os.environ:
        index = 0
    if index >= count:
        raise UsageError(f"There is no {accelerator.type}:{index}: torch finds {count} here, numbered from 0.")
    device = torch.device(accelerator.type, index)
    try:
        torch.accelerator.set_device_index(index)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if is_hardware_error(error):
            raise DeviceFaultError(f"{device} reports: {str(error).splitlines()[0]}") from error
        raise DeviceUnusableError(f"{device} is installed, but cannot be used: {error}") from error
    return device


def is_hardware_error(error: BaseException) -> bool:
    """Tell whether CUDA or HIP has reported an error that no program can cause."""
    return isinstance(error, RuntimeError) and _HARDWARE_ERROR.search(str(error)) is not None


def _require_no_unreachable_gpu(accelerator: torch.device | None) -> None:
    """Raise if a GPU is installed that torch cannot reach. A pass on the CPU would hide that the node is broken."""
    if any(os.environ.get(variable) in ("", "-1") for variable in _VISIBILITY_VARIABLES):
        return
    if cards := _cards_on_bus(accelerator):
        cause = (
            f"torch {torch.__version__} is built for the CPU alone"
            if accelerator is None
            else "torch cannot reach it: check the driver, and that this job or container was given the card"
        )
        raise DeviceUnusableError(
            f"An accelerator is installed (PCI {', '.join(cards)}), but {cause}. To check the CPU, set device=cpu."
        )


def _cards_on_bus(accelerator: torch.device | None) -> list[str]:
    # Most laptops have AMD or Intel graphics, which count only where torch was built to use them.
    vendors = {_NVIDIA}
    if torch.version.hip:
        vendors.add(_AMD)
    if accelerator is not None and accelerator.type == "xpu":
        vendors.add(_INTEL)
    cards = []
    for folder in sorted(PCI_DEVICES.glob("*")):
        try:
            vendor, kind = ((folder / name).read_text().strip() for name in ("vendor", "class"))
        except OSError:
            continue
        is_gpu = kind.startswith(_DISPLAY_CLASS) and vendor in vendors
        if is_gpu or (kind.startswith(_ACCELERATOR_CLASS) and vendor in (_NVIDIA, _AMD)):
            cards.append(folder.name)
    return cards
