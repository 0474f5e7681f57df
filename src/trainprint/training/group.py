"""Ranks in one torch.distributed process group, formed in the same way under every launcher."""

import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from trainprint.core.errors import UsageError
from trainprint.core.job_dir import ADDRESS, JobDir, RankInfo
from trainprint.core.settings import Settings
from trainprint.digests.logical_bytes import unobserved
from trainprint.training.devices import is_hardware_error, select_device
from trainprint.training.parallelism import Parallelism

T = TypeVar("T")
# The parent judges a hang, and must do so before the waiting ranks give up.
_EXTRA_TIMEOUT_SECONDS = 600
_MAX_SECONDS = 10**8
_PEER_GONE = ("gloo/transport", "Connection closed by peer", "Connection reset by peer")


class Group(Parallelism):
    def __init__(self, rank_info: RankInfo, settings: Settings, job_dir: JobDir) -> None:
        super().__init__(rank_info, settings.engine.trainers)
        self.timeout = timedelta(seconds=min(settings.timeout, _MAX_SECONDS) + _EXTRA_TIMEOUT_SECONDS)
        self.trainer_group: Any = None
        self._job_dir = job_dir
        self._is_waiting = False

    def connect(self, device_setting: str) -> torch.device:
        rank_info = self.rank_info
        device = select_device(device_setting, rank_info.local_rank)
        if rank_info.local_ranks == rank_info.ranks:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        with self.waiting():
            dist.init_process_group(
                self.backend(device),
                store=self._open_store(),
                rank=rank_info.rank,
                world_size=rank_info.ranks,
                timeout=self.timeout,
            )
            if self.trainers < rank_info.ranks:
                self.trainer_group = dist.new_group(list(range(self.trainers)), timeout=self.timeout)
        return device

    def backend(self, device: torch.device) -> str:
        return "gloo"

    def gather(self, value: T, *, with_servers: bool = False) -> list[T]:
        values: list[Any] = [None] * (self.rank_info.ranks if with_servers else self.trainers)
        with self.waiting(), unobserved():
            dist.all_gather_object(values, value, None if with_servers else self.trainer_group)
        return values

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False

    def progress(self) -> float:
        return math.inf if self._is_waiting else 0

    def disconnect(self) -> None:
        # A rank that left early would close connections that others still read from.
        self.gather(None, with_servers=True)

    def _open_store(self) -> TCPStore:
        """Open the group's TCP store. Rank 0 listens on a port that the system picks, so that jobs never collide."""
        if self.rank_info.rank == 0:
            listener, host = self._listen()
            port = listener.getsockname()[1]
            store = TCPStore(
                host, port, None, True, self.timeout, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            self._job_dir.post(ADDRESS, [host, port])
            return store
        self._job_dir.wait_for(ADDRESS)
        host, port = self._job_dir.read(ADDRESS)
        return TCPStore(host, port, None, False, self.timeout)

    def _listen(self) -> tuple[socket.socket, str]:
        rank_info = self.rank_info
        is_local = rank_info.local_ranks == rank_info.ranks
        host, _, port = (rank_info.rendezvous or f"{socket.gethostname()}:0").rpartition(":")
        try:
            listener = socket.create_server(("127.0.0.1" if is_local else "", int(port)), backlog=socket.SOMAXCONN)
        except OSError as error:
            raise UsageError(f"rank 0 cannot listen on port {port}: {error.strerror}") from error
        return listener, "127.0.0.1" if is_local else host


class DataParallel(Group):
    # DDP regroups its buckets after the first step, which changes the order of each sum over three or more ranks.
    needs_warmup_backward = True

    def connect(self, device_setting: str) -> torch.device:
        self._device = super().connect(device_setting)
        return self._device

    def backend(self, device: torch.device) -> str:
        if device.type == "cpu":
            return "gloo"
        return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"

    def wrap(self, model: nn.Module) -> nn.Module:
        if self._device.type != "cpu" and any(getattr(module, "sparse", False) is True for module in model.modules()):
            raise UsageError(
                "this workload has sparse gradients, which only gloo reduces. Use engine=ps or device=cpu."
            )
        # Each rank computes the initial weights itself. Copying rank 0's would hide a rank that got them wrong.
        return nn.parallel.DistributedDataParallel(model, init_sync=False)

    def progress(self) -> float:
        """Count the collectives begun. A waiting rank has begun one more than the rank that it waits for."""
        group: Any = dist.group.WORLD
        return super().progress() or (group._get_sequence_number_for_group() if group else 0)


def is_lost_contact(error: Exception) -> bool:
    is_peer_gone = isinstance(error, RuntimeError) and any(words in str(error) for words in _PEER_GONE)
    return (isinstance(error, dist.DistError) or is_peer_gone) and not is_hardware_error(error)


def describe_lost_contact(error: Exception, rank_info: RankInfo) -> str:
    text = " ".join(str(error).split())[:500]
    # gloo offers its peers the address of the host's name, which Debian and Ubuntu put on loopback.
    if rank_info.local_ranks < rank_info.ranks and "[127." in text:
        return f"a host's name resolves to loopback, so set GLOO_SOCKET_IFNAME ({text})"
    return text
