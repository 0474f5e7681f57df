"""The training script of the diff campaign. It is copied to a folder, and run as a user's script would be.

Usage: train.py MODEL PRECISION SEED OUTPUT [CHANGE ...]. diff_cases.py lists the changes.
"""

import math
import os
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

MODEL, PRECISION, SEED, OUTPUT, *CHANGES = sys.argv[1:]
WIDTH, HEADS, CLASSES, LENGTH, SIDE, BATCH, STEPS, EXPERTS, IGNORED = 64, 4, 50, 32, 24, 16, 5, 4, -100
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def has(change: str, is_planted_here: bool = True) -> bool:
    return is_planted_here and change in CHANGES


class Norm(nn.LayerNorm):
    def __init__(self, is_last: bool = False) -> None:
        super().__init__(WIDTH, eps=1e-6 if has("epsilon", is_last) else 1e-5)
        self.is_unbiased = has("unbiased_variance", is_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (has("own_norm") or self.is_unbiased):
            return super().forward(x)
        x = x.float()
        variance = x.var(-1, keepdim=True, unbiased=self.is_unbiased)
        return (x - x.mean(-1, keepdim=True)) * (variance + self.eps).rsqrt() * self.weight + self.bias


class Down(nn.Linear):
    is_last = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if has("hidden_rounding", self.is_last):
            x = x.half().float()
        if has("split_sum") or has("bias_twice", self.is_last):
            (left, right), (first, second) = x.chunk(2, -1), self.weight.chunk(2, 1)
            extra = self.bias if has("bias_twice", self.is_last) else None
            return F.linear(left, first, self.bias) + F.linear(right, second, extra)
        return super().forward(x)


class Transposed(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias

    def forward(self, x: torch.Tensor) -> Any:
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


class FeedForward(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        up = nn.Linear(WIDTH, 2 * WIDTH)
        self.up = Transposed(up) if has("transposed") else up
        self.act = nn.GELU("tanh" if has("tanh_gelu", is_last) else "none")
        self.down = Down(2 * WIDTH, WIDTH)
        self.down.is_last = is_last

    def forward(self, x: torch.Tensor) -> Any:
        return self.down(self.act(self.up(x)))


class Mixture(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(FeedForward(is_last) for _ in range(EXPERTS))
        self.normalizes = not has("router_weights", is_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(2)
        weights = weights / weights.sum(-1, keepdim=True) if self.normalizes else weights
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            output = output.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return output.view_as(x)


class Attention(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        parts = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        if has("fused"):
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH, device="meta")
            self.qkv.weight = nn.Parameter(torch.cat([part.weight for part in parts]))
            self.qkv.bias = nn.Parameter(torch.cat([part.bias for part in parts]))
        else:
            self.query, self.key, self.value = parts
        self.out, self.is_last = nn.Linear(WIDTH, WIDTH), is_last

    def forward(self, x: torch.Tensor) -> Any:
        parts = self.qkv(x).chunk(3, -1) if has("fused") else (self.query(x), self.key(x), self.value(x))
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(int(has("mask_off_by_one", self.is_last)))
        mask[-1, 0] = not has("one_mask_entry", self.is_last)
        scale = 1 / math.sqrt(WIDTH if has("attention_scale", self.is_last) else WIDTH // HEADS)
        if has("sdpa"):
            mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        else:
            mixed = (query @ key.mT * scale).masked_fill(~mask, -math.inf).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.wide = nn.Conv2d(WIDTH, 2 * WIDTH, 1)
        self.act = nn.ReLU()
        padding: Any = "replicate" if has("padding", is_last) else "zeros"
        self.narrow = nn.Conv2d(2 * WIDTH, WIDTH, 3, padding=1, groups=8, padding_mode=padding)

    def forward(self, x: torch.Tensor) -> Any:
        return self.narrow(self.act(self.wide(x.permute(0, 3, 1, 2).contiguous()))).permute(0, 2, 3, 1)


class Recurrence(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=not has("batch_first", is_last))

    def forward(self, x: torch.Tensor) -> Any:
        # Not every CPU has an LSTM in bf16.
        with torch.autocast("cpu", enabled=False):
            return self.lstm(x.float())[0]


class Block(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = Norm(), Norm(is_last)
        self.mixer = {"cnn": Convolution, "lstm": Recurrence}.get(MODEL, Attention)(is_last)
        self.feed = (Mixture if MODEL == "moe" else FeedForward)(is_last)
        self.detaches = has("detached", is_last)

    def forward(self, x: torch.Tensor) -> Any:
        x = x + self.mixer(self.norm1(x))
        hidden = self.norm2(x)
        return x + self.feed(hidden.detach() if self.detaches else hidden)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(3, WIDTH) if MODEL == "cnn" else nn.Embedding(CLASSES, WIDTH)
        self.add_module("layers" if has("renamed") else "blocks", nn.ModuleList([Block(False), Block(True)]))
        self.head = nn.Linear(WIDTH, CLASSES)

    def stack(self) -> Any:
        return self.layers if has("renamed") else self.blocks

    def forward(self, x: torch.Tensor) -> Any:
        # On a CPU, torch's layer norm sums its gradients in the dtype of its input, and in bf16 that loses half of a
        # long sum. diff rightly calls that `precision`, so the residual stream stays in fp32.
        x = self.stem(x).float()
        for block in self.stack():
            x = checkpoint(block, x, use_reentrant=False) if has("recomputation") else block(x)
        return self.head(x)


def parallelize(network: Network) -> Any:
    if RANKS == 1:
        return torch.compile(network) if has("compile") else network
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (RANKS,))
    if has("tensor_parallel"):
        for block in network.stack():
            parallelize_module(block.feed, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    elif has("fsdp"):
        for module in (*network.stack(), network):
            fully_shard(module, mesh=mesh)
    else:
        return nn.parallel.DistributedDataParallel(network)
    return network


def build_optimizer(network: Network) -> torch.optim.Optimizer:
    is_decayed = {name: has("decay_on_norms") or "norm" not in name for name, _ in network.named_parameters()}
    groups = [
        {
            "params": [each for name, each in network.named_parameters() if is_decayed[name] == decays],
            "weight_decay": decay,
        }
        for decays, decay in ((True, 0.01), (False, 0.0))
    ]
    betas, epsilon = (0.9, 0.95 if has("beta") else 0.999), 1e-6 if has("adam_epsilon") else 1e-8
    return torch.optim.AdamW(groups, 1e-3, betas, epsilon, fused=has("fused_optimizer") or None)


def draw_batch(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """The samples have unequal numbers of labels, as padded sequences do."""
    places = (SIDE, SIDE) if MODEL == "cnn" else (LENGTH,)
    labels = torch.randint(CLASSES, (BATCH, *places), generator=generator)
    labels[: BATCH // 4, places[0] // 2 :] = IGNORED
    if MODEL == "cnn":
        inputs = torch.randn(BATCH, *places, 3, generator=generator)
    else:
        inputs = torch.randint(CLASSES, (BATCH, *places), generator=generator)
    order = torch.arange(BATCH).roll(3) if has("reordered") else torch.arange(BATCH)
    return inputs[order], labels[order]


def run_passes(model: Any, inputs: torch.Tensor, labels: torch.Tensor, scaler: torch.amp.GradScaler) -> float:
    """Run the step's forward and backward passes, and return its mean loss."""
    shares = 1 if has("tensor_parallel") else RANKS
    is_split = has("accumulation") or has("loss_not_divided") or has("mean_of_means")
    own_inputs, own_labels = (each[RANK % shares :: shares].chunk(4 if is_split else 1) for each in (inputs, labels))
    total = torch.zeros(())
    for x, y in zip(own_inputs, own_labels, strict=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=(PRECISION == "bf16") != has("other_precision")):
            logits = (model.module if has("never_reduced") else model)(x).float().flatten(0, -2)
        loss = F.cross_entropy(logits, y.flatten(), label_smoothing=0.001 if has("label_smoothing") else 0.0)
        share = (y != IGNORED).sum() / (labels != IGNORED).sum()
        total += (loss * share).detach()
        weight = 1 if has("loss_not_divided") else 1 / len(own_inputs) if has("mean_of_means") else share
        scaler.scale(loss * weight * (1 if has("world_size_twice") else shares)).backward()
    if shares > 1:
        dist.all_reduce(total)
    return float(total)


def train() -> None:
    if has("threads"):
        torch.set_num_threads(2)
    torch.manual_seed(int(SEED))
    network = Network()
    model, optimizer = parallelize(network), build_optimizer(network)
    scaler = torch.amp.GradScaler("cpu", enabled=has("loss_scaling") or has("clipped_while_scaled"))
    generator = torch.Generator().manual_seed(int(SEED) + 1000)
    losses, gradients = [], []
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (0.5 if step >= (4 if has("schedule") else 3) else 1)
        losses.append(run_passes(model, *draw_batch(generator), scaler))
        if has("clipped_while_scaled"):
            nn.utils.clip_grad_norm_(network.parameters(), 1000)
        scaler.unscale_(optimizer)
        gradients.append(np.concatenate([whole_gradient(network.stem), whole_gradient(network.head)]))
        scaler.step(optimizer)
        scaler.update()
        if not has("gradients_kept"):
            optimizer.zero_grad()
    if RANK == 0:
        np.savez(OUTPUT, losses=losses, gradients=gradients)
    if RANKS > 1:
        dist.destroy_process_group()


def whole_gradient(layer: Any) -> Any:
    gradient = layer.weight.grad
    return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).flatten().numpy()


if __name__ == "__main__":
    train()
