"""A user's own workload. The variable QUIRK stands in for what a bad machine does."""

import os
import time

import torch
from torch import nn

from trainprint.core.errors import DeviceFaultError
from trainprint.workloads.base import Batch, Dataset, Workload


class Points:
    def __len__(self):
        return 64

    def take(self, positions):
        return Batch({"points": torch.stack([positions / 64, positions % 2], dim=1)}, positions % 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(2, 2), 0
        # A flipped bit is evidence against the hardware only in a tensor of some size.
        self.register_buffer("table", torch.ones(256))

    def forward(self, points):
        self.calls += 1
        quirk = os.environ.get("QUIRK")
        if quirk == "slow":
            time.sleep(0.3)
        if quirk == "noisy":
            points = points + int.from_bytes(os.urandom(3)) / 2**24
        if quirk == "crash" and self.calls == 3:
            raise RuntimeError("the bus fell off")
        if quirk == "fault" and self.calls == 3:
            raise DeviceFaultError("it has an uncorrectable ECC error")
        if quirk == "hang" and self.calls == 3:
            print("about to hang")
            time.sleep(600)
        return self.layer(points)


class Quirky(Workload):
    learning_rate: float

    def build_dataset(self, prepared, seed):
        return Dataset("points", Points())

    def build_model(self, dataset):
        return Model()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.learning_rate)
