"""Measures device time and peak memory."""

import resource
import sys
from pathlib import Path

import torch


class DeviceTimer:
    """Times the work that is queued on a device's current stream between `start` and `stop`."""

    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self._started: torch.Event | None = None

    def start(self) -> None:
        if self._device.type != "cpu":
            self._started = self._mark()

    def stop(self) -> float | None:
        """Wait for the device and return the milliseconds since `start`. Return None on a CPU, which has no events."""
        if self._started is None:
            return None
        started, self._started = self._started, None
        stopped = self._mark()
        stopped.synchronize()
        return started.elapsed_time(stopped)

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event


def peak_host_memory() -> int:
    """Return this process's peak resident memory in bytes."""
    try:
        # Linux's getrusage would count what the parent held before this program started.
        status = Path("/proc/self/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_device_memory(device: torch.device | str) -> int | None:
    """Return the peak bytes allocated to tensors on the device, or None where torch does not count them."""
    device = torch.device(device)
    if device.type == "cpu":
        return None
    try:
        return torch.accelerator.max_memory_allocated(device)
    except RuntimeError:
        return None
