"""Small trainings for the guard's tests."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainprint.digests.tensors import digest


class Net(nn.Module):
    def __init__(self, middle=None, checkpointing=None):
        super().__init__()
        self.first, self.last = nn.Linear(32, 64), nn.Linear(64, 32)
        self.middle = middle or nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
        self.checkpointing = checkpointing

    def forward(self, x):
        x = self.first(x)
        x = self.middle(x) if self.checkpointing is None else checkpoint(self.middle, x, **self.checkpointing)
        return self.last(x)


class Training:
    def __init__(self, make_model=Net, dtype=torch.float32, optimizer=torch.optim.AdamW, shape=(64, 32)):
        torch.manual_seed(0)
        self.model, self.dtype, self.shape = make_model(), dtype, shape
        self.optimizer = optimizer(self.model.parameters())

    def loss(self):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype is not torch.float32):
            return self.model(torch.randn(self.shape)).float().square().mean()

    def take(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return self

    @property
    def bits(self):
        return [digest(each) for each in (*self.model.state_dict().values(), torch.get_rng_state())]


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
