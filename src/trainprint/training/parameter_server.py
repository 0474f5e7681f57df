"""Workers that compute gradients, and servers that hold the parameters and the optimizer.

In each exchange a worker pushes to a server, and gets back that shard as it is once the push has been applied.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainprint.core.job_dir import JobDir, RankInfo
from trainprint.core.settings import Settings
from trainprint.recorder.recorder import Recorder
from trainprint.training import shards
from trainprint.training.checkpoints import model_and_optimizer
from trainprint.training.group import Group
from trainprint.training.shards import Shard, Tensors
from trainprint.workloads.base import Workload
from trainprint.workloads.lazy_adam import LazyAdam
from trainprint.workloads.portable import Stream


class _Role(Group):
    def __init__(self, rank_info: RankInfo, settings: Settings, job_dir: JobDir) -> None:
        super().__init__(rank_info, settings, job_dir)
        self.settings, self.strategy = settings, settings.engine.strategy
        self.sync_every = settings.engine.sync_every or 1

    def own_state(self, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        return model_and_optimizer(model, optimizer)

    def split(self, model: nn.Module) -> list[Shard]:
        return shards.split_parameters(model, self.rank_info.ranks - self.trainers)


class OnServers(Optimizer):
    """A placeholder for a worker's optimizer, when the real one is on the servers."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__(parameters, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Do nothing. The exchange with the servers that follows updates the weights."""


class Worker(_Role):
    def build_optimizer(self, workload: Workload, model: nn.Module) -> Optimizer:
        self._shards = self.split(model)
        self._named = dict(pair for shard in self._shards for pair in shard)
        self._tables = {f"{name}.weight" for name, module in model.named_modules() if getattr(module, "sparse", False)}
        self._kept: dict[str, torch.Tensor] = {}
        """Under geo, the weights as last pulled; otherwise the sum of the gradients not yet pushed."""
        if self.strategy != "geo":
            return OnServers(model.parameters())
        self._kept = {name: parameter.detach().clone() for name, parameter in self._named.items()}
        return workload.build_optimizer(model)

    @torch.no_grad()
    def after_optimizer_step(self, step: int, recorder: Recorder) -> None:
        for name, parameter in self._named.items():
            if self.strategy != "geo" and (gradient := parameter.grad) is not None:
                total = self._kept[name] + gradient if name in self._kept else gradient
                # Repeated rows are summed now, as a checkpoint has them, or a resumed run would sum in another order.
                self._kept[name] = total.coalesce() if total.is_sparse else total
        if step % self.sync_every:
            return
        for server, shard in enumerate(self._shards, self.trainers):
            pushed = [self._push_of(name) for name, _ in shard]
            for (name, _), tensor in zip(shard, pushed, strict=True):
                if tensor is not None and (self.sync_every > 1 or self.strategy == "geo"):
                    recorder.add("local_gradient", f"{name}.pushed", tensor)
            with self.waiting():
                shards.send(pushed, server)
                _, pulled = shards.receive(shard, server)
            for (name, parameter), tensor in zip(shard, pulled, strict=True):
                assert tensor is not None
                _overwrite(parameter, tensor)
                if self.strategy == "geo":
                    _overwrite(self._kept[name], tensor)

    def own_state(self, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        kept = {name: (each.values() if each.is_sparse else each, _rows_of(each)) for name, each in self._kept.items()}
        return super().own_state(model, optimizer) | {"kept": kept}

    def restore(self, state: dict[str, Any]) -> None:
        self._kept = {}
        for name, (values, rows) in state["kept"].items():
            like = self._named[name]
            self._kept[name] = (values if rows is None else shards.as_rows(rows, values, like)).to(like.device)

    def _push_of(self, name: str) -> torch.Tensor | None:
        if self.strategy != "geo":
            total = self._kept.pop(name, None)
            return total if total is None or self.sync_every == 1 else total / self.sync_every
        change = self._kept[name] - self._named[name]
        if name not in self._tables:
            return change
        rows = change.any(dim=1).nonzero()[:, 0]
        return shards.as_rows(rows, change[rows], change)


class Server(_Role):
    is_server = True

    def connect(self, device_setting: str) -> torch.device:
        return super().connect("cpu")

    def build_optimizer(self, workload: Workload, model: nn.Module) -> Optimizer:
        self._shard = self.split(model)[self.rank_info.rank - self.trainers]
        own = {parameter for _, parameter in self._shard}
        if self.strategy == "geo":
            # The workers have taken their optimizer's steps. What is left is to average how far they moved.
            self._optimizer: Optimizer = torch.optim.SGD(model.parameters(), 1 / self.trainers)
        else:
            self._optimizer = workload.build_optimizer(model)
        for group in self._optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter in own]
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter not in own:
                    setattr(module, name, None)
        self._stale: dict[str, torch.Tensor] = {}
        """For each table, [worker, row]: whether that worker's copy of the row may be out of date."""
        # Momentum goes on moving a row after its last gradient.
        self._is_lazy = self.strategy == "geo" or isinstance(self._optimizer, LazyAdam | torch.optim.SparseAdam)
        return self._optimizer

    @torch.no_grad()
    def after_optimizer_step(self, step: int, recorder: Recorder) -> None:
        if step % self.sync_every:
            return
        if self.strategy == "sync":
            pushes = [self._receive(worker)[1] for worker in range(self.trainers)]
            self._apply([self._mean(of_workers) for of_workers in zip(*pushes, strict=True)], recorder)
            for worker in range(self.trainers):
                self._reply(worker)
            return
        for expected in self._arrivals(step):
            sender, push = self._receive(expected)
            self._apply(push, recorder)
            self._reply(sender)

    def own_state(self, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        return super().own_state(model, optimizer) | {"stale": self._stale}

    def restore(self, state: dict[str, Any]) -> None:
        self._stale = state["stale"]

    def _arrivals(self, step: int) -> list[int | None]:
        if self.settings.determinism == "off":
            return [None] * self.trainers
        return list(Stream(self.settings.seed, "arrival", step).words(self.trainers).argsort(kind="stable").tolist())

    def _receive(self, worker: int | None) -> tuple[int, Tensors]:
        with self.waiting():
            return shards.receive(self._shard, worker)

    def _mean(self, gradients: Tensors) -> torch.Tensor | None:
        present = [gradient for gradient in gradients if gradient is not None]
        return reduce(torch.add, present) / self.trainers if present else None

    def _apply(self, gradients: Tensors, recorder: Recorder) -> None:
        for (name, parameter), gradient in reversed(list(zip(self._shard, gradients, strict=True))):
            parameter.grad = gradient
            if gradient is None:
                continue
            recorder.add("gradient", name, gradient)
            if (rows := _rows_of(gradient)) is not None:
                if name not in self._stale:
                    self._stale[name] = torch.zeros(self.trainers, len(parameter), dtype=torch.bool)
                self._stale[name][:, rows] = True
        if recorder.observer:
            recorder.observer.see_gradients(self._optimizer, list(self._shard))
        self._optimizer.step()

    def _reply(self, worker: int) -> None:
        tensors: list[torch.Tensor] = []
        for name, parameter in self._shard:
            if name in self._stale:
                rows = self._stale[name][worker].nonzero()[:, 0]
                self._stale[name][worker, rows] = not self._is_lazy
                tensors.append(shards.as_rows(rows, parameter[rows], parameter))
            else:
                tensors.append(parameter)
        with self.waiting():
            shards.send(tensors, worker)


def _rows_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.coalesce().indices()[0] if tensor.is_sparse else None


def _overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    source = source.to(target.device)
    if source.is_sparse:
        target.index_copy_(0, source.indices()[0], source.values())
    else:
        target.copy_(source)
