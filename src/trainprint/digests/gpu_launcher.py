"""Launches the Triton kernels on one device, with as little Python as a launch allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from trainprint.digests import gpu_kernel
from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.reference import word_keys

WARPS = 4
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 15, 1 << 18
_WANTED_CHUNKS = 512


@dataclass(frozen=True)
class Table:
    """Tells a kernel where several tensors lie. It serves any number of launches on the stream that it was made on."""

    entries: torch.Tensor
    count: int
    chunks: int
    chunk_bytes: int


class TritonKernel:
    """It must only be given the addresses of live, plain, contiguous tensors. `rows` is that of zeroed results."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_interpreted = device.type == "cpu"
        self._keys = word_keys(device).to(torch.int32)
        self._keys_address = self._keys.data_ptr()
        self._compiled: dict[str, Any] = {}
        self._stream_of: Callable[[int], int] = (
            (lambda _: 0) if self._is_interpreted else triton.runtime.driver.active.get_current_stream
        )

    def current_stream(self) -> int:
        return self._stream_of(self.device.index)

    def digest_span(self, address: int, size: int, rows: int, stream: int) -> None:
        chunk_bytes = _chunk_bytes(size)
        self._launch("digest_one", -(-size // chunk_bytes), stream, address, size, chunk_bytes, rows)

    def table_of(self, addresses: Sequence[int], sizes: Sequence[int], formats: Sequence[int]) -> Table:
        chunk_bytes = _chunk_bytes(sum(sizes))
        chunks = -(-np.array(sizes) // chunk_bytes)
        with unobserved():
            entries = torch.from_numpy(np.stack([addresses, sizes, chunks.cumsum() - chunks, formats], axis=1))
            if not self._is_interpreted:
                # A copy from pageable memory would wait for the stream.
                entries = entries.pin_memory().to(self.device, non_blocking=True)
        return Table(entries, len(sizes), int(chunks.sum()), chunk_bytes)

    def run_on_table(self, kernel: str, table: Table, rows: int, stream: int) -> None:
        """`kernel` is `digest_many` or `measure_many`."""
        with torch._C.DisableTorchFunction():
            address = table.entries.data_ptr()
        self._launch(kernel, table.chunks, stream, address, table.count, table.chunk_bytes, rows)

    def _launch(self, name: str, programs: int, stream: int, data: int, size: int, chunk: int, rows: int) -> None:
        arguments = (data, size, chunk, self._keys_address, rows)
        if not programs:
            return
        if self._is_interpreted:
            getattr(gpu_kernel, name)[(programs,)](*arguments)
        elif torch.accelerator.current_device_index() != self.device.index:
            with torch.accelerator.device_index(self.device.index):
                self._launch(name, programs, stream, data, size, chunk, rows)
        elif (compiled := self._compiled.get(name)) is None:
            self._compiled[name] = getattr(gpu_kernel, name)[(programs,)](*arguments, num_warps=WARPS)
        else:
            # Triton's usual call would look the kernel up again, which takes several times as long as the launch.
            function, metadata = compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)


def _chunk_bytes(size: int) -> int:
    """Small chunks spread a small tensor over the whole card. Large ones spend less on adding up their sums."""
    return min(max(1 << (size // _WANTED_CHUNKS).bit_length(), _SMALLEST_CHUNK), _LARGEST_CHUNK)
