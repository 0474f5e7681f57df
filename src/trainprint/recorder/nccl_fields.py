"""The platform's fields for NCCL, on which the bits of a sum over ranks depend."""

import ctypes
import hashlib
import os
from pathlib import Path
from typing import Any

import torch

from trainprint.core.nccl import ORDER_VARIABLES

# A file's other lines, such as the names of network interfaces, rightly differ between like nodes.
_FILE_SETTINGS = (*ORDER_VARIABLES, "NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE")


def nccl_version() -> str | None:
    """Ask the library that is loaded. torch knows only the version that it was compiled against."""
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    number = ctypes.c_int()
    try:
        ctypes.CDLL(torch._C.__file__).ncclGetVersion(ctypes.byref(number))
    except AttributeError:
        # NCCL is linked into this torch, so the two versions are one.
        return ".".join(map(str, torch.cuda.nccl.version()))
    return f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"


def reduction_fields() -> dict[str, Any]:
    """Return what shapes NCCL's rings, beside the layout of the ranks."""
    files = [Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")), Path("/etc/nccl.conf")]
    lines = [line for file in files if os.access(file, os.R_OK) for line in file.read_bytes().splitlines()]
    settings = [line.strip() for line in lines if line.strip().decode(errors="replace").startswith(_FILE_SETTINGS)]
    conf = hashlib.sha256(b"\n".join(settings)).hexdigest()[:16] if settings else None
    return {"nccl_conf": conf, **{name: os.environ.get(name) for name in ORDER_VARIABLES}}


def card_number(device: torch.device) -> str:
    """Return the card's number on its host, as far as the list of visible cards shows it."""
    visible = (os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES", "")).split(",")
    is_listed = device.index < len(visible) and visible[device.index].strip().isdecimal()
    return visible[device.index].strip() if is_listed else str(device.index)
