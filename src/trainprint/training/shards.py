"""Which server holds which parameter, and how a shard's tensors travel. A sparse one travels as its rows."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from trainprint.core.errors import UsageError

Shard = list[tuple[str, nn.Parameter]]
Tensors = Sequence[torch.Tensor | None]
_ABSENT, _DENSE = -1, -2
_HEADER, _ROWS, _VALUES = 1, 2, 3


def split_parameters(model: nn.Module, servers: int) -> list[Shard]:
    """Give each tensor, largest first, to the server that holds the least. Each shard keeps the model's order."""
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    if len(named) < servers:
        raise UsageError(f"engine.servers={servers}, but the model has only {len(named)} tensors to share out")
    loads, owners = [0] * servers, {}
    for name, parameter in sorted(named, key=lambda pair: -pair[1].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += parameter.numel()
    return [[pair for pair in named if owners[pair[0]] == server] for server in range(servers)]


def as_rows(rows: torch.Tensor, values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Build a sparse tensor that has `values` in `rows`, which must be sorted and distinct."""
    return torch.sparse_coo_tensor(rows[None], values, like.shape, is_coalesced=True, check_invariants=True)


def send(tensors: Tensors, peer: int) -> None:
    header, rows, values = [], [], []
    for tensor in tensors:
        if tensor is None:
            header.append(_ABSENT)
        elif tensor.is_sparse:
            merged = tensor.detach().cpu().coalesce()
            rows.append(merged.indices()[0])
            values.append(merged.values().flatten())
            header.append(len(rows[-1]))
        else:
            values.append(tensor.detach().cpu().flatten())
            header.append(_DENSE)
    dist.send(torch.tensor(header), peer, tag=_HEADER)
    for tag, parts in ((_ROWS, rows), (_VALUES, values)):
        if sum(map(len, parts)):
            dist.send(torch.cat(parts), peer, tag=tag)


def receive(shard: Shard, peer: int | None) -> tuple[int, Tensors]:
    """Receive a shard from `peer`, or from whichever rank sends first. Return the sender and the tensors."""
    header = torch.zeros(len(shard), dtype=torch.int64)
    peer = dist.recv(header, peer, tag=_HEADER)
    counts, likes = header.tolist(), [parameter for _, parameter in shard]
    sizes = [
        like.numel() if count == _DENSE else max(count, 0) * like.shape[1:].numel()
        for count, like in zip(counts, likes, strict=True)
    ]
    rows = _receive_parts([max(count, 0) for count in counts], torch.int64, peer, _ROWS)
    values = _receive_parts(sizes, likes[0].dtype, peer, _VALUES)
    tensors: list[torch.Tensor | None] = []
    for count, like, own_rows, own_values in zip(counts, likes, rows, values, strict=True):
        if count < 0:
            tensors.append(own_values.view(like.shape) if count == _DENSE else None)
        else:
            tensors.append(as_rows(own_rows, own_values.view(count, *like.shape[1:]), like))
    return peer, tensors


def _receive_parts(sizes: list[int], dtype: torch.dtype, peer: int, tag: int) -> Sequence[torch.Tensor]:
    whole = torch.zeros(sum(sizes), dtype=dtype)
    if len(whole):
        dist.recv(whole, peer, tag=tag)
    parts: Sequence[torch.Tensor] = whole.split(sizes)
    return parts
