"""DDP and then FSDP2, under torchrun. Prints each rank's results."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))


def sharded():
    model, mesh = mlp(), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


dist.init_process_group("gloo")
for build in (lambda: nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True), sharded):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        model(torch.randn(4, 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    shards = [getattr(each, "to_local", each.detach)().detach().numpy().tobytes() for each in model.parameters()]
    print(f"result {dist.get_rank()} {hashlib.sha256(b''.join(shards)).hexdigest()}\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
