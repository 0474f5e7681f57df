"""A small image model for `diff`. Each argument names a harmless change or a bug."""

import copy
import os
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

has = set(sys.argv[1:]).__contains__
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0] > 0.01)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.norm = nn.GroupNorm(2, 8, eps=1e-6 if has("epsilon") else 1e-5)
        self.drop = nn.Dropout(0.1 if has("dropout") else 0)
        self.add_module("dense" if has("renamed") else "hidden", nn.Linear(8 * 36, 32))
        self.scale = nn.RMSNorm(32, torch.finfo(torch.float32).eps if has("stated_epsilon") else None)
        self.head = nn.Linear(32, 10)
        if has("spare"):
            self.spare = nn.Parameter(torch.ones(7))

    def forward(self, x):
        assert x.dtype == torch.float32 or not has("fp32_only"), "this kernel takes fp32"
        x = self.norm(self.conv(x))
        x = self.drop(Gate.apply(x) if has("backward") else x.relu()).flatten(1)
        hidden = self.dense if has("renamed") else self.hidden
        x = F.linear(x.flip(1), hidden.weight.flip(1), hidden.bias) if has("other_order") else hidden(x)
        x = x.bfloat16().float() if has("cast") else x
        return self.head(self.scale(self.drop(x) / 20))


torch.backends.mkldnn.enabled = not has("without_onednn")
torch.manual_seed(1 if has("seed") else 0)
model = network = Network().to(torch.bfloat16 if has("bf16_weights") else torch.float32)
if has("checkpoint"):
    if not os.path.exists("start.pt"):
        torch.save(network.state_dict(), "start.pt")
    network.load_state_dict(torch.load("start.pt"))
network.conv.weight.requires_grad_(not has("frozen"))
average = copy.deepcopy(network).requires_grad_(False)
if RANKS > 1:
    torch.distributed.init_process_group("gloo")
    model = torch.distributed.fsdp.FullyShardedDataParallel(
        network, device_id=torch.device("cpu"), use_orig_params=True
    )
if has("traced") or has("compiled"):
    model = torch.compile(network, backend="eager" if has("traced") else "inductor")
optimizer = None if has("by_hand") else torch.optim.SGD(model.parameters(), 0.01, weight_decay=1e-3 * has("decay"))
generator = np.random.default_rng(os.getpid() if has("unseeded") else int(has("data")))
for step in range(3):
    if has("crash") and step == 1:
        raise RuntimeError("the disk is away")
    images = torch.from_numpy(generator.normal(size=(8, 3, 8, 8)).astype("float32")).to(network.head.bias.dtype)
    labels = torch.from_numpy(generator.integers(10, size=8))
    parts = 2 if has("micro_batches") else 1
    for x, y in zip(images.chunk(parts), labels.chunk(parts), strict=True):
        loss = F.cross_entropy(model(x).float(), y) / (1 if has("not_divided") else parts)
        (loss * float("nan") if has("nan") and step == 1 else loss).backward()
    if optimizer:
        optimizer.step()
    with torch.no_grad():
        for weight in () if optimizer else network.parameters():
            weight -= 0.01 * weight.grad
        for mean, weight in zip(average.parameters(), network.parameters(), strict=True) if RANKS == 1 else ():
            mean.lerp_(weight, 0.2 if has("average") else 0.1)
    model.zero_grad()
if has("afterwards"):
    network.head.weight.data.mul_(1.01)
if has("saves"):
    torch.save(network.state_dict(), "final.pt")
