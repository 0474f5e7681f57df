"""Asks torch and NVIDIA's management library, NVML, for this node's GPUs.

Each question is put by a child process with a time limit, since a driver that hangs takes its caller with it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainprint.core.errors import DeviceFaultError, DeviceUnusableError
from trainprint.core.places import Device
from trainprint.launch.processes import describe_exit

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
DRIVER_SECONDS = 120
"""A driver that takes longer than this to list its cards is hung."""
_LOADING_SECONDS = 600
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Gpu:
    index: int | None = None
    """Its number in the library that listed it."""
    name: str | None = None
    """Its name in torch, such as cuda:3. It is None for a card that torch does not see."""
    model: str | None = None
    uuid: str | None = None
    pci: str | None = None
    used_mib: int = 0
    processes: list[int] = field(default_factory=list)
    fault: str | None = None
    """What is wrong with the hardware, as the end of a sentence about the card."""
    is_reachable: bool = True

    @property
    def label(self) -> str:
        """The card as an operator finds it. torch's names shift when a card goes missing."""
        known = [self.uuid and f"GPU-{self.uuid}", self.pci and f"the card at {self.pci}"]
        return next(filter(None, known), self.name or f"GPU {self.index}")

    @property
    def device(self) -> Device:
        return Device(self.name or self.label, self.model, self.uuid, self.pci)

    def describe(self, predicate: str | None) -> str:
        return f"{self.label}{f' at {self.pci}' if self.uuid and self.pci else ''} {predicate}"

    def is_same_card(self, other: "Gpu") -> bool:
        """A MIG slice has a UUID of its own, and the address of its card."""
        return bool(self.uuid and self.uuid == other.uuid) or bool(self.pci and self.pci == other.pci)


def are_gpus_hidden() -> bool:
    """Tell whether the user has hidden every GPU on purpose."""
    return any(os.environ.get(variable) in ("", "-1") for variable in VISIBILITY_VARIABLES)


def list_gpus(library: Literal["nvml", "torch"]) -> list[Gpu]:
    """Return the GPUs that the library shows. NVML shows none on a node without NVIDIA's driver.

    Raise DeviceFaultError if the whole driver hangs, and DeviceUnusableError for a failure that software may cause.
    """
    lines = _run_listing(library)
    cards: dict[int, dict[str, Any]] = defaultdict(dict)
    for line in lines:
        if "error" in line:
            raise DeviceUnusableError(f"{library} cannot list the GPUs: {line['error'][:400]}")
        if "index" in line:
            cards[line["index"]] |= line
    hung = {index for index, card in cards.items() if card.pop("is_hung", False)}
    if not hung and "has_ended" not in lines[-1]:
        raise DeviceFaultError(f"its driver hangs, and did not list the GPUs for {library} in {DRIVER_SECONDS} s")
    stuck = f"hangs: its driver gave no answer in {DRIVER_SECONDS} s"
    gpus = [Gpu(**cards[index]) for index in sorted(cards)]
    return [replace(gpu, fault=stuck, is_reachable=False) if gpu.index in hung else gpu for gpu in gpus]


def _run_listing(library: str) -> list[dict[str, Any]]:
    """Return what the child reported until it ended, or until the driver's time was up."""
    with tempfile.NamedTemporaryFile(prefix="trainprint-") as file:
        # A process that cannot be killed must not hold this command's output open.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "trainprint.launch.gpu_listing", library, file.name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            # Loading torch from a slow file system says nothing about the driver, so it has a limit of its own.
            has_begun = _wait_for(process, Path(file.name), _LOADING_SECONDS, b"\n")
            if has_begun:
                _wait_for(process, Path(file.name), DRIVER_SECONDS, b"has_ended")
            code = process.poll()
            lines = [json.loads(line) for line in file.read().split(b"\n")[:-1]]
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
    if not has_begun or (code is not None and "has_ended" not in lines[-1]):
        how = f"did not start in {_LOADING_SECONDS} s" if code is None else describe_exit(code)
        raise DeviceUnusableError(f"the process that asks {library} for the GPUs {how}")
    return lines


def _wait_for(process: "subprocess.Popen[bytes]", path: Path, seconds: float, text: bytes) -> bool:
    # Polls are counted in place of time, so a job that the scheduler suspends does not wake up as a hang.
    for _ in range(round(seconds / _POLL_SECONDS)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if text in path.read_bytes():
            return True
        if process.returncode is not None:
            break
    return False
