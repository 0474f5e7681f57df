"""Brings results from a device to the host without making the training wait for them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.value import DIGEST_BYTES

if TYPE_CHECKING:
    from trainprint.digests.gpu_launcher import TritonKernel
    from trainprint.digests.layouts import Group

Awaited = Callable[[], bytes]
"""Returns a result, and first waits for the device if that has not got so far yet."""
_ROWS = 2048


class HostCopy:
    """The values that a tensor has at this point of the current stream. Make it inside `unobserved()`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
        self._copied = None
        if not tensor.is_cpu:
            self._copied = torch.Event(tensor.device)
            self._copied.record(torch.accelerator.current_stream(tensor.device))

    def wait(self) -> torch.Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy

    def to_bytes(self) -> bytes:
        with unobserved():
            return self.wait().numpy().tobytes()


class Launches:
    """Launches kernels on the current stream, and collects their rows. Call `send` before asking for any of them."""

    def __init__(self) -> None:
        # Rows are zeroed, filled and copied on one stream, which puts the three in order.
        self._open: dict[tuple[TritonKernel, int], _Rows] = {}
        self._unsent: list[_Rows] = []

    def digest_span(self, kernel: "TritonKernel", address: int, size: int) -> Awaited:
        stream = kernel.current_stream()
        rows, result = self._reserve(kernel, stream, 1)
        kernel.digest_span(address, size, rows, stream)
        return result

    def run_on_group(self, kernel: "TritonKernel", name: str, group: "Group") -> Awaited:
        stream = kernel.current_stream()
        if (table := group.tables.get(stream)) is None:
            table = group.tables[stream] = kernel.table_of(group.addresses, group.sizes, group.formats)
        rows, result = self._reserve(kernel, stream, table.count)
        kernel.run_on_table(name, table, rows, stream)
        return result

    def send(self) -> None:
        for rows in self._unsent:
            rows.send()
        self._open, self._unsent = {}, []

    def _reserve(self, kernel: "TritonKernel", stream: int, count: int) -> tuple[int, Awaited]:
        rows = self._open.get((kernel, stream))
        if rows is None or rows.used + count > rows.capacity:
            rows = self._open[kernel, stream] = _Rows(kernel.device, max(count, _ROWS))
            self._unsent.append(rows)
        first = rows.used
        rows.used += count
        return rows.address + first * DIGEST_BYTES, partial(rows.read, first, count)


class _Rows:
    def __init__(self, device: torch.device, capacity: int) -> None:
        with unobserved():
            self._rows = torch.zeros((capacity, 4), dtype=torch.int64, device=device)
            self.address = self._rows.data_ptr()
        self.capacity, self.used = capacity, 0
        self._stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        self._values: bytes | None = None

    def send(self) -> None:
        with unobserved():
            if self._stream is None:
                self._copy = HostCopy(self._rows[: self.used])
            else:
                with self._stream:
                    self._copy = HostCopy(self._rows[: self.used])

    def read(self, first: int, count: int) -> bytes:
        if self._values is None:
            self._values = self._copy.to_bytes()
        return self._values[first * DIGEST_BYTES : (first + count) * DIGEST_BYTES]
