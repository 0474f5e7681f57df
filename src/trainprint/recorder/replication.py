"""Finds which weights of a user's training are replicated, and over which ranks."""

import weakref
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainprint.recorder import torch_internals
from trainprint.recorder.names import Named


class Replication:
    """Only DDP and DTensor say that a weight is replicated. Any other may be sharded by hand, and is left alone."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._groups: dict[tuple[int, ...], set[str]] = defaultdict(set)

    def see_wrapper(self, wrapper: DistributedDataParallel) -> None:
        self._wrappers.add(wrapper)

    def add(self, parameters: Named) -> None:
        for (name, _), ranks in zip(parameters, self.ranks_of([each for _, each in parameters]), strict=True):
            if len(ranks) > 1:
                self._groups[ranks].add(name)

    def ranks_of(self, weights: list[torch.Tensor]) -> list[tuple[int, ...]]:
        """Return, for each weight, the ranks that must hold the same bits of it."""
        if not (dist.is_available() and dist.is_initialized()):
            return [() for _ in weights]
        under_ddp = self._ranks_under_ddp()
        return [
            _ranks_with_same_shard(each) if hasattr(each, "placements") else under_ddp.get(id(each), ())
            for each in weights
        ]

    def to_json(self) -> list[dict[str, Any]]:
        return [{"ranks": list(ranks), "weights": sorted(names)} for ranks, names in self._groups.items()]

    def _ranks_under_ddp(self) -> dict[int, tuple[int, ...]]:
        found: dict[int, tuple[int, ...]] = {}
        for wrapper in self._wrappers:
            if not torch_internals.averages_only_at_intervals(wrapper):
                ranks = tuple(sorted(dist.get_process_group_ranks(wrapper.process_group)))
                named = wrapper.module.named_parameters()
                found |= {id(parameter): ranks for name, parameter in named if name not in wrapper.parameters_to_ignore}
        return found


def _ranks_with_same_shard(tensor: Any) -> tuple[int, ...]:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    pairs = zip(tensor.placements, coordinate, strict=True)
    ranks: torch.Tensor = mesh.mesh[tuple(slice(None) if placement.is_replicate() else at for placement, at in pairs)]
    return tuple(sorted(ranks.flatten().tolist()))
