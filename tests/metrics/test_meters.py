import subprocess
import sys

import psutil
import torch

from trainprint.metrics.meters import DeviceTimer, peak_device_memory, peak_host_memory


def test_the_cpu_has_no_device_figures():
    timer = DeviceTimer(torch.device("cpu"))
    timer.start()
    assert timer.stop() is None
    assert peak_device_memory(torch.device("cpu")) is None


class Stream:
    """A device's queue, on which work takes time only once the host waits for it."""

    def __init__(self):
        self.queued_ms, self.done_ms = 0, 0


class Event:
    def __init__(self, device, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.stream, self.at_ms = stream, stream.queued_ms

    def synchronize(self):
        self.stream.done_ms = max(self.stream.done_ms, self.at_ms)

    def elapsed_time(self, later):
        if later.at_ms > later.stream.done_ms:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return later.at_ms - self.at_ms


def test_the_timer_gives_the_time_of_the_work_queued_on_its_own_device(monkeypatch):
    streams = {"cuda:0": Stream(), "cuda:1": Stream()}
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: streams[str(device)])
    timer = DeviceTimer("cuda:1")
    streams["cuda:1"].queued_ms += 100
    timer.start()
    streams["cuda:0"].queued_ms += 20
    streams["cuda:1"].queued_ms += 7
    assert timer.stop() == 7
    assert timer.stop() is None


def test_peak_host_memory_outlasts_the_allocation():
    block = torch.ones(64 << 20, dtype=torch.uint8)
    resident = psutil.Process().memory_info().rss
    del block
    assert 0.98 * resident <= peak_host_memory() < psutil.virtual_memory().total


def test_peak_host_memory_is_not_inherited_over_exec():
    # A stand-in for torch keeps the second program far smaller than the first.
    second = (
        "import sys, types; sys.modules['torch'] = types.SimpleNamespace(device=str, Event=str);"
        "from trainprint.metrics.meters import peak_host_memory; print(peak_host_memory())"
    )
    first = f"import os, sys; block = b'x' * (128 << 20); os.execv(sys.executable, [sys.executable, '-c', {second!r}])"
    assert 1 << 20 < int(subprocess.check_output([sys.executable, "-c", first])) < 100 << 20
