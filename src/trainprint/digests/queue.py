"""The recorder's hot path: queues digests during a step, and returns them together at its end."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from trainprint.digests.kernel_choice import device_kernel, host_kernel, to_bytes
from trainprint.digests.logical_bytes import logical_bytes, unobserved
from trainprint.digests.value import DIGEST_BYTES

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SMALL_BYTES = 1 << 18
_in_function_mode = torch._C._is_torch_function_mode_enabled


class DigestQueue:
    """Collects digests in the order of the calls. A call that meets an unreadable tensor queues nothing."""

    def __init__(self) -> None:
        self._host = host_kernel()
        self._chunks: list[bytes] = []
        # For each device, the results that are still on it, with the positions in `_chunks` that they will fill.
        self._waiting: dict[torch.device, list[tuple[Tensor, list[int]]]] = defaultdict(list)

    def add(self, tensor: Tensor) -> None:
        """Captures the tensor's bits as they are now; it may be overwritten straight after."""
        host = self._host
        if host and (address := _plain_address(tensor)) and tensor.is_cpu:
            size = tensor.nbytes
            self._chunks.append(
                host.digest_span(address, size) if size < _SMALL_BYTES else host.digest_spans((address, size))
            )
        else:
            self.add_many((tensor,))

    def add_many(self, tensors: Sequence[Tensor]) -> None:
        """Add several tensors, with one kernel call or launch for each device."""
        spans: list[int] = []
        for tensor in tensors:
            if not (self._host and (address := _plain_address(tensor)) and tensor.is_cpu):
                with unobserved():
                    self._add_plain([each if _plain_address(each) else logical_bytes(each) for each in tensors])
                return
            spans += (address, tensor.nbytes)
        if self._host:
            self._chunks.append(self._host.digest_spans(spans))

    def drain(self) -> bytes:
        """Return 32 bytes for each tensor added since the last drain, after waiting for the devices that hold any."""
        for device, launches in self._waiting.items():
            if device.type != "cpu":
                torch.accelerator.synchronize(device)  # The launches may be on several streams.
            with unobserved():
                values = to_bytes(torch.cat([rows for rows, _ in launches]))
            self._fill([place for _, places in launches for place in places], values)
        self._waiting.clear()
        values = b"".join(self._chunks)
        self._chunks.clear()
        return values

    def _add_plain(self, tensors: list[Tensor]) -> None:
        first = len(self._chunks)
        places_by_device = defaultdict(list)
        for place, tensor in enumerate(tensors, first):
            places_by_device[tensor.device].append(place)
        self._chunks += [b""] * len(tensors)
        for device, places in places_by_device.items():
            group = [tensors[place - first] for place in places]
            if self._host and device.type == "cpu":
                spans = [number for tensor in group for number in (tensor.data_ptr(), tensor.nbytes)]
                self._fill(places, self._host.digest_spans(spans))
            else:
                rows = device_kernel(device)(group)
                self._waiting[device].append((rows, places))

    def _fill(self, places: list[int], values: bytes) -> None:
        for number, place in enumerate(places):
            self._chunks[place] = values[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]


def _plain_address(tensor: Tensor) -> int:
    """Return the address of a tensor that can be digested in place, or 0 if it needs `logical_bytes` first."""
    if type(tensor) not in PLAIN_TYPES or _in_function_mode():
        return 0
    try:
        if not tensor.is_contiguous() or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return 0
        address = tensor.data_ptr()
    except RuntimeError:  # Compressed sparse layouts, mkldnn and torch.func's wrappers have no memory of their own.
        return 0
    # With no storage behind it (meta, freed), the address is just the offset, at 16 bytes an element at most.
    return address if address > 16 * tensor.storage_offset() else 0
