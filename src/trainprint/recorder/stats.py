"""Tensors' norms and non-finite counts, by which drift is measured. They take a small, fixed amount of memory."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from trainprint.digests.kernel_choice import device_kernel
from trainprint.digests.layouts import FLOAT_FORMATS, PLAIN_TYPES, Layout, plain_address
from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.results import Awaited, HostCopy, Launches
from trainprint.recorder import torch_internals
from trainprint.recorder.tensor_copies import in_memory_order

TensorStats = tuple[float, int]
"""A tensor's norm, and the number of its values that are NaN or infinite."""
_ROW = 4096
_MAX_PLAIN_SUM = 16 * _ROW
_PIECE_ELEMENTS = 1024 * _ROW
_KERNEL_ROW = struct.Struct("<dq16x")


class StatsQueue:
    """Measures tensors as they are at each call, without waiting for a device."""

    def __init__(self) -> None:
        self._stats: list[TensorStats | HostCopy | None] = []
        self._launches = Launches()
        self._launched: list[tuple[Awaited, list[int | None]]] = []
        """Each launch's rows, and the place in `_stats` of each row that the kernel could fill."""

    def add_many(self, tensors: Sequence[torch.Tensor], layout: Layout | None = None) -> None:
        first, places = len(self._stats), range(len(tensors))
        with unobserved():
            if layout:
                measured = self._launch(layout, [first + place for place in places])
            else:
                views = {first + place: view for place in places if (view := _flat_view(tensors[place])) is not None}
                measured = self._launch(Layout(list(views.values())), list(views)) if views else set()
            self._stats += [None if first + place in measured else _stats_of(tensors[place]) for place in places]

    def take(self) -> Callable[[], list[TensorStats | None]]:
        """Empty the queue. The result has None for a tensor that holds no floating-point numbers."""
        self._launches.send()
        waiting, launched, self._stats, self._launched = self._stats, self._launched, [], []

        def read() -> list[TensorStats | None]:
            stats = [_read_pair(each) if isinstance(each, HostCopy) else each for each in waiting]
            for rows, places in launched:
                for place, (squares, nonfinite) in zip(places, _KERNEL_ROW.iter_unpack(rows()), strict=True):
                    if place is not None:
                        stats[place] = (math.sqrt(squares), nonfinite)
            return stats

        return read

    def _launch(self, layout: Layout, places: list[int]) -> set[int | None]:
        measured: set[int | None] = set()
        for group in layout.groups:
            if any(group.formats) and (kernel := device_kernel(group.device)):
                own = [places[each] if known else None for each, known in zip(group.places, group.formats, strict=True)]
                self._launched.append((self._launches.run_on_group(kernel, "measure_many", group), own))
                measured.update(own)
        return measured


def tensor_stats(tensors: Iterable[torch.Tensor]) -> list[TensorStats | None]:
    (queue := StatsQueue()).add_many(list(tensors))
    return queue.take()()


def any_nonfinite(tensors: Iterable[torch.Tensor]) -> bool:
    return any(stats and stats[1] for stats in tensor_stats(tensors))


def _flat_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """View a tensor on an accelerator as it lies in memory, if it has no gaps. The order of its values is no matter."""
    if tensor.is_cpu or tensor.dtype not in FLOAT_FORMATS:
        return None
    tensor = torch_internals.local_shard(tensor)
    if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested:
        tensor = in_memory_order(tensor)
    return tensor if plain_address(tensor) else None


def _stats_of(tensor: torch.Tensor) -> TensorStats | HostCopy | None:
    tensor = torch_internals.local_shard(tensor)
    if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.is_mkldnn:
        return None
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if not tensor.is_floating_point() or tensor.dtype is torch.float4_e2m1fn_x2:
        return None
    norm = _norm(tensor, _widened)
    if not tensor.is_cpu:
        return HostCopy(torch.stack([norm.float(), _nonfinite_count(tensor).float()]))
    if math.isfinite(value := norm.item()):
        return value, 0
    return _norm(tensor, torch.Tensor.double).item(), int(_nonfinite_count(tensor))


def _read_pair(pair: HostCopy) -> TensorStats:
    with unobserved():
        norm, nonfinite = pair.wait().tolist()
    return norm, int(nonfinite)


def _norm(tensor: torch.Tensor, widen: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Compute the norm in rows, since one long fp32 sum loses more digits than the drift that it is to measure."""
    if tensor.numel() > _MAX_PLAIN_SUM:
        tensor = torch.cat([_row_norms(widen(piece).reshape(-1)) for piece in _pieces(tensor)])
    norm: torch.Tensor = torch.linalg.vector_norm(widen(tensor))
    return norm


def _row_norms(flat: torch.Tensor) -> torch.Tensor:
    whole = len(flat) // _ROW * _ROW
    return torch.cat([torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1), flat[whole:]])


def _nonfinite_count(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([(~_widened(piece).isfinite()).sum() for piece in _pieces(tensor)]).sum()


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield views that together hold each element once, and that are small enough to be copied."""
    if tensor.numel() <= _PIECE_ELEMENTS:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(_PIECE_ELEMENTS)
    elif (rows := _PIECE_ELEMENTS // tensor[0].numel()) > 0:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
