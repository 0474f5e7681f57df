import subprocess
import sys
from unittest import mock

import psutil
import torch

from trainprint.metrics.meters import DeviceTimer, peak_device_memory, peak_host_memory


def test_the_cpu_has_no_device_figures():
    timer = DeviceTimer(torch.device("cpu"))
    timer.start()
    assert timer.stop() is None
    assert peak_device_memory(torch.device("cpu")) is None


def test_timer_waits_for_the_second_event_before_reading_it(monkeypatch):
    events = mock.Mock()
    monkeypatch.setattr(torch, "Event", mock.Mock(side_effect=[events.first, events.second]))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: f"stream of {device}")
    timer = DeviceTimer("cuda:1")
    timer.start()
    assert timer.stop() is events.first.elapsed_time.return_value
    assert events.mock_calls == [
        mock.call.first.record("stream of cuda:1"),
        mock.call.second.record("stream of cuda:1"),
        mock.call.second.synchronize(),
        mock.call.first.elapsed_time(events.second),
    ]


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
