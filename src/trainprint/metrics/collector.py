"""Logs step times and memory from a user's own loop, with the interface of Cambricon's MetricCollector."""

import fcntl
import json
import math
import os
import platform
import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from trainprint.core.errors import UsageError
from trainprint.core.files import read_text
from trainprint.metrics.meters import DeviceTimer, peak_device_memory, peak_host_memory
from trainprint.metrics.summary import summarize_times

_DEFAULT_FIELDS = {
    "BENCHMARK_LOG": (
        *("net", "batch_size", "cards", "precision", "DPF_mode"),
        *("batch_time_avg", "batch_time_var", "hardware_time_avg", "hardware_time_var", "throughput"),
    ),
    "AVG_LOG": ("net", "accuracy"),
}
_MEMORY_FIELDS = ("peak_host_memory_bytes", "peak_device_memory_bytes")
_WARMUP_VARIABLE = "MLU_ADAPTIVE_STRATEGY_COUNT"
_MAX_CONFIG_CHARACTERS = 1 << 20
_MAX_NESTING = 32

Fields = Mapping[str, Sequence[str]]


class MetricCollector:
    """Times the steps between `place` and `record`; `dump` appends one JSON line to each log.

    It is off, and every call does nothing, unless an environment variable names a log. `fields` maps such variables to
    the fields of their records, or is the path of a JSON file that does. `device` defaults to the current accelerator.
    """

    def __init__(
        self,
        enable: bool = True,
        enable_only_benchmark: bool = False,
        enable_only_avglog: bool = False,
        record_elapsed_time: bool = False,
        record_hardware_time: bool = False,
        profile_memory: bool = False,
        *,
        fields: Fields | str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        only = {"BENCHMARK_LOG": enable_only_benchmark, "AVG_LOG": enable_only_avglog}
        chosen = [variable for variable, wanted in only.items() if wanted]
        self._logs = _find_logs(fields, chosen, profile_memory) if enable else []
        if not self._logs:
            return
        self._warmup = _read_warmup()
        self._dataset = os.environ.get("DATASET_NAME") or None
        self._device = _resolve_device(device)
        self._device_timer = DeviceTimer(self._device) if record_hardware_time else None
        self._profile_memory = profile_memory
        timers = {"batch_time": record_elapsed_time, "hardware_time": record_hardware_time}
        self._seconds: dict[str, list[float]] = {name: [] for name, wanted in timers.items() if wanted}
        self._inserted: dict[str, Any] = {}
        self._placed_at: float | None = None
        self._steps = 0

    def place(self) -> None:
        """Starts a step."""
        if self._logs:
            self._placed_at = time.perf_counter()
            if self._device_timer:
                self._device_timer.start()

    def record(self) -> None:
        """Ends a step, and starts the next unless `place` does. Before any `place`, it only starts one."""
        if not self._logs:
            return
        if self._placed_at is not None:
            # Wait for the device first, since the step is not over until its queued work is.
            device_ms = self._device_timer.stop() if self._device_timer else None
            elapsed = time.perf_counter() - self._placed_at
            self._steps += 1
            if self._steps > self._warmup:
                if "batch_time" in self._seconds:
                    self._seconds["batch_time"].append(elapsed)
                if device_ms is not None:
                    self._seconds["hardware_time"].append(device_ms / 1000)
        self.place()

    def insert_metrics(self, **metrics: Any) -> None:
        """Adds values of your own, which win over measured ones. NumPy values and tensors become plain numbers."""
        if self._logs:
            self._inserted |= {name: _plain(value, name) for name, value in metrics.items()}

    def get_metrics(self) -> dict[str, Any]:
        """Returns every measured or inserted value, whether or not a log lists it. It is empty when off."""
        if not self._logs:
            return {}
        metrics: dict[str, Any] = {}
        for name, seconds in self._seconds.items():
            metrics[f"{name}_avg"] = statistics.fmean(seconds) if seconds else None
            metrics[f"{name}_var"] = statistics.pvariance(seconds) if seconds else None
            summary = summarize_times([1000 * each for each in seconds], name)
            metrics |= {key: value for key, value in summary.items() if not key.endswith(("_mean_ms", "_variance"))}
        if self._profile_memory:
            metrics |= zip(_MEMORY_FIELDS, (peak_host_memory(), peak_device_memory(self._device)), strict=True)
        metrics |= self._inserted
        metrics.setdefault("throughput", _throughput(metrics))
        return metrics

    def dump(self) -> None:
        """Appends a record to each log. Any number of processes may do so at once."""
        if not self._logs:
            return
        if self._seconds and self._steps <= self._warmup:
            warnings.warn(
                f"MetricCollector has no times to report: {self._steps} steps were recorded, and "
                f"{_WARMUP_VARIABLE} discards the first {self._warmup}.",
                RuntimeWarning,
                stacklevel=2,
            )
        date = datetime.now().astimezone().isoformat(sep=" ", timespec="seconds")
        known = {"date": date, "device": _device_name(self._device), "dataset": self._dataset} | self.get_metrics()
        for variable, path, names in self._logs:
            record = {name: known.get(name) for name in ("date", *names, "device", "dataset")}
            try:
                _append_line(path, json.dumps(record, allow_nan=False).encode())
            except OSError as error:
                raise UsageError(f"Cannot append to {path}, which {variable} names: {error.strerror}.") from error

    def __str__(self) -> str:
        return str(self.get_metrics())


def _find_logs(
    fields: Fields | str | os.PathLike[str] | None, chosen: list[str], profile_memory: bool
) -> list[tuple[str, Path, Sequence[str]]]:
    lists: dict[str, Sequence[str]] = dict(_DEFAULT_FIELDS)
    if profile_memory:
        lists["BENCHMARK_LOG"] = (*lists["BENCHMARK_LOG"], *_MEMORY_FIELDS)
    if fields is not None:
        lists |= _read_fields(fields)
    return [(name, Path(os.environ[name]).absolute(), lists[name]) for name in chosen or lists if os.environ.get(name)]


def _read_fields(source: Fields | str | os.PathLike[str]) -> Fields:
    fields: Any = source
    if isinstance(source, str | os.PathLike):
        try:
            fields = json.loads(read_text(Path(source), _MAX_CONFIG_CHARACTERS))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read the field lists in {source}: {error}") from error
    if not isinstance(fields, Mapping) or not all(
        isinstance(names, list | tuple) and all(isinstance(name, str) for name in (variable, *names))
        for variable, names in fields.items()
    ):
        raise UsageError('fields must map environment variables to lists of names, as in {"AVG_LOG": ["net"]}.')
    return fields


def _read_warmup() -> int:
    text = os.environ.get(_WARMUP_VARIABLE, "").strip() or "0"
    if not text.isdecimal():
        raise UsageError(f"{_WARMUP_VARIABLE} must be a whole number of steps, 0 or more, not {text!r}.")
    return int(text)


def _resolve_device(device: torch.device | str | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _device_name(device: torch.device) -> str | None:
    if device.type != "cpu":
        get_name = getattr(torch.get_device_module(device), "get_device_name", None)
        return str(get_name(device)) if get_name else device.type
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    except OSError:
        lines = []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine() or None)


def _throughput(metrics: Mapping[str, Any]) -> float | None:
    try:
        rate = float(metrics["batch_size"]) * float(metrics["cards"]) / float(metrics["batch_time_avg"])
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None
    return rate if math.isfinite(rate) else None


def _plain(value: Any, name: str, depth: int = 0) -> Any:
    """Convert a value to types that strict JSON can hold."""
    if depth > _MAX_NESTING:
        raise UsageError(f"The metric {name!r} is nested more than {_MAX_NESTING} deep.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, name, depth + 1) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "__float__"):
        return float(value) if math.isfinite(value) else None
    return str(value)


def _append_line(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)  # On NFS, appending alone is not atomic.
        except OSError:
            warnings.warn(f"{path} cannot be locked; records from several nodes may mix.", RuntimeWarning, stacklevel=3)
        file.write(line + b"\n")
