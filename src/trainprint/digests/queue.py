"""The recorder's hot path: queues digests during a step, and returns them together at its end."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainprint.digests.kernel_choice import device_kernel, host_kernel
from trainprint.digests.layouts import Group, Layout, plain_address, transposed_address
from trainprint.digests.logical_bytes import logical_bytes, unobserved
from trainprint.digests.reference import reference_digests
from trainprint.digests.results import Awaited, HostCopy, Launches
from trainprint.digests.value import DIGEST_BYTES

_SMALL_BYTES = 1 << 18


class DigestQueue:
    """Collects digests in the order of the calls. A call that meets an unreadable tensor queues nothing.

    Each call captures the bits as they are at that moment, so a tensor may be overwritten straight after.
    """

    def __init__(self) -> None:
        self._host = host_kernel()
        self._parts: list[bytes | Awaited] = []
        self._launches = Launches()

    def add(self, tensor: Tensor) -> None:
        if address := plain_address(tensor):
            self.add_plain(tensor, address, tensor.nbytes, None if tensor.is_cpu else tensor.device)
        elif self._host and (address := transposed_address(tensor)):
            self._parts.append(self._host.digest_transposed(address, *tensor.shape))
        else:
            self.add_many((tensor,))

    def add_plain(self, tensor: Tensor, address: int, size: int, accelerator: torch.device | None) -> None:
        """Add a tensor that is known to be readable in place."""
        if accelerator is None and (host := self._host):
            is_small = size < _SMALL_BYTES
            self._parts.append(host.digest_span(address, size) if is_small else host.digest_spans((address, size)))
        elif kernel := device_kernel(accelerator or tensor.device):
            self._parts.append(self._launches.digest_span(kernel, address, size))
        else:
            self.add_many((tensor,))

    def add_many(self, tensors: Sequence[Tensor], layout: Layout | None = None) -> None:
        """Add several tensors, with one kernel call or launch for each device. `layout` is theirs, if it is known."""
        if layout is None:
            with unobserved():
                tensors = [each if plain_address(each) else logical_bytes(each) for each in tensors]
                layout = Layout(tensors)
        parts = [self._digest(group, tensors) for group in layout.groups]
        self._parts += [partial(_in_order, parts, layout.order)] if len(parts) > 1 else parts

    def take(self) -> Awaited:
        """Empty the queue without waiting for a device. The result has 32 bytes for each tensor that was added."""
        self._launches.send()
        parts, self._parts = self._parts, []
        return partial(_joined, parts)

    def drain(self) -> bytes:
        return self.take()()

    def _digest(self, group: Group, tensors: Sequence[Tensor]) -> bytes | Awaited:
        if self._host and group.device.type == "cpu":
            return self._host.digest_spans(group.spans)
        if kernel := device_kernel(group.device):
            return self._launches.run_on_group(kernel, "digest_many", group)
        with unobserved():
            return HostCopy(reference_digests([tensors[place] for place in group.places])).to_bytes


def _joined(parts: list[bytes | Awaited]) -> bytes:
    return b"".join([part if isinstance(part, bytes) else part() for part in parts])


def _in_order(parts: list[bytes | Awaited], order: np.ndarray) -> bytes:
    return np.frombuffer(_joined(parts), np.uint8).reshape(-1, DIGEST_BYTES).take(order, axis=0).tobytes()
