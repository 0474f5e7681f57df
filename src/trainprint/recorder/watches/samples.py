"""Takes a checksum of each of a training's first samples, since a batch's digest does not show what it is made of."""

import json
import zlib
from collections.abc import Callable

import torch

from trainprint.core.step_settings import SAMPLES
from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.digests.logical_bytes import UnreadableTensorError, logical_bytes, unobserved
from trainprint.digests.results import HostCopy

_MAX_SAMPLES, _MAX_BYTES, _MAX_STEPS = 4096, 64 << 20, 256


class SampleWatch:
    """It follows one input, the first that has two dimensions or more, and takes its rows for the samples."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._batches: list[HostCopy] = []
        self._samples_left, self._bytes_left, self._steps_left = _MAX_SAMPLES, _MAX_BYTES, _MAX_STEPS

    def see_input(self, name: str, tensor: torch.Tensor) -> None:
        if min(self._samples_left, self._steps_left) <= 0 or self._name not in (None, name):
            return
        if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
            return
        if tensor.dim() < 2 or not tensor.numel() or tensor.is_quantized:
            return
        self._name, row_bytes = name, tensor.nbytes // len(tensor)
        count = min(len(tensor), self._samples_left, self._bytes_left // row_bytes)
        # The list must have no gap, so it ends at the first sample that is left out.
        self._samples_left = self._samples_left - count if count == len(tensor) else 0
        self._bytes_left -= count * row_bytes
        try:
            with unobserved():
                rows = logical_bytes(tensor[:count]).reshape(-1).view(torch.uint8).view(count, row_bytes)
                self._batches.append(HostCopy(rows))
        except UnreadableTensorError:
            self._samples_left = 0

    def take_step(self) -> Callable[[], dict[str, str]]:
        self._steps_left -= 1
        batches, self._batches = self._batches, []

        def read() -> dict[str, str]:
            checksums = "".join(map(_checksums, batches))
            return {f"{SAMPLES}.{self._name}": json.dumps(checksums)} if checksums else {}

        return read


def _checksums(batch: HostCopy) -> str:
    with unobserved():
        rows = batch.wait().numpy()
    # A sample stays the same in a batch that pads it with more zeros.
    return "".join(f"{zlib.crc32(row.tobytes().rstrip(bytes(1))):08x}" for row in rows)
