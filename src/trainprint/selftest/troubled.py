"""The workload of the trainings that go through the whole chain. What befalls each is read from a file."""

import json
import secrets
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from trainprint.selftest.faults import Fault
from trainprint.selftest.injector import Injector
from trainprint.workloads.base import Batch, Dataset
from trainprint.workloads.lstm import Lstm

_RACING_TERMS = 4096


class Troubled(Lstm):
    troubles: Path
    """A JSON list, of which each training takes the first. Only the path is in the workload that the checks see."""
    racy: bool = False

    @cached_property
    def _trouble(self) -> dict[str, Any]:
        own, *later = json.loads(self.troubles.read_text()) or [{}]
        self.troubles.write_text(json.dumps(later))
        return dict(own)

    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        return super().build_dataset(prepared, seed + self._trouble.get("other_data", 0))

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = super().build_optimizer(model)
        if "fault" not in self._trouble:
            return optimizer
        injector, taken = Injector(Fault(**self._trouble["fault"])), []
        weight = dict(model.named_parameters())[self._trouble["parameter"]]

        def after_step(*_: Any) -> None:
            taken.append(True)
            injector.write("weight", len(taken), [weight])
            injector.write("optimizer", len(taken), list(optimizer.state[weight].values()))

        def after_backward(parameter: Any) -> None:
            injector.write("gradient", len(taken) + 1, [parameter.grad])

        weight.register_post_accumulate_grad_hook(after_backward)
        optimizer.register_step_post_hook(after_step)
        return optimizer

    def loss(self, output: Any, batch: Batch) -> torch.Tensor:
        if self.racy:
            # Adds in an order that no seed decides, as atomic additions do. A true race needs idle cores to show.
            order = torch.randperm(_RACING_TERMS, generator=torch.Generator().manual_seed(secrets.randbits(63)))
            sums = torch.zeros(self.num_classes).index_add_(0, order % self.num_classes, order.float().sin())
            output = output + sums.to(output.device)
        return super().loss(output, batch)
