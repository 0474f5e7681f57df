"""Times a step without the recorder's own work. That work happens inside `with clock:`."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from time import perf_counter_ns

import torch

from trainprint.recorder.watches.values import is_due

_Interval = tuple[torch.Event, torch.Event]


class HostClock:
    def __init__(self) -> None:
        self.recording_ms = 0.0
        """What the recorder has taken of all the steps that have been read."""
        self._depth = 0
        self._stopped_ns: int | None = None
        self.restart()

    def start(self, recorded: Hashable, *, with_stats: bool) -> None:
        """Begin a step. Steps that have the same `recorded` cost the recorder about the same."""
        if self._stopped_ns is not None:
            self.recording_ms += (perf_counter_ns() - self._stopped_ns) / 1e6
        self.restart()

    def restart(self) -> None:
        """Leave out of the step all that has happened since its start."""
        self._started_ns, self._paused_ns = perf_counter_ns(), 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._entered_ns = perf_counter_ns()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._paused_ns += perf_counter_ns() - self._entered_ns

    def stop(self) -> Callable[[], float]:
        """End the step. The result gives its milliseconds, and may be called once `all_launched` has been."""
        self._stopped_ns = perf_counter_ns()
        self.recording_ms += self._paused_ns / 1e6
        milliseconds = max(0, self._stopped_ns - self._started_ns - self._paused_ns) / 1e6
        return lambda: milliseconds

    def all_launched(self) -> None:
        """Call this when the last of the step's digests has been queued."""

    def has_device_caught_up(self) -> bool:
        """Say whether the device has finished all that came before this step."""
        return True


class DeviceClock(HostClock):
    """Reads the device's own time from events, and never makes the host wait.

    Two events around a piece of the recorder's work show what it cost the step: its kernels if the device was busy,
    and its Python if the device was waiting for the host. The events cost as much as a small digest, so most steps go
    without them, and take the median of the last three that had them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: Counter[Hashable] = Counter()
        self._costs: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._pauses: list[_Interval] | None = None
        super().__init__()

    def start(self, recorded: Hashable, *, with_stats: bool) -> None:
        self._recorded = (recorded, with_stats)
        self._steps[self._recorded] += 1
        self._pauses = [] if is_due(self._steps[self._recorded]) else None
        self._started = self._mark()

    def restart(self) -> None:
        self._pauses = None if self._pauses is None else []
        self._started = self._mark()

    def __enter__(self) -> None:
        self._depth += 1
        if self._pauses is not None and self._depth == 1:
            self._entered = self._mark()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._depth -= 1
        if self._pauses is not None and not self._depth and kind is None:
            self._pauses.append((self._entered, self._mark()))

    def stop(self) -> Callable[[], float]:
        step, pauses, costs = (self._started, self._mark()), self._pauses, self._costs[self._recorded]
        self._pauses = None
        self._launched = launched = torch.Event(self._device, enable_timing=True)

        def read() -> float:
            if pauses is not None:
                costs.append(sum(map(_milliseconds, pauses)))
            cost = statistics.median(costs) if pauses is None else costs[-1]
            self.recording_ms += cost + _milliseconds((step[1], launched))
            return max(0.0, _milliseconds(step) - cost)

        return read

    def all_launched(self) -> None:
        self._launched.record(torch.accelerator.current_stream(self._device))

    def has_device_caught_up(self) -> bool:
        return self._started.query()

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event


def _milliseconds(interval: _Interval) -> float:
    # The two may be on different streams.
    for event in interval:
        event.synchronize()
    return interval[0].elapsed_time(interval[1])
