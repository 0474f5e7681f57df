"""Three ranks under torchrun, of which rank 1 has a fault. Usage: guarded_ranks.py WRAPPER FAULT.

Each rank prints how many optimizer steps it has taken, however it ends.
"""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.faulty_operators import Once, Stuck, flip, planted

wrapper, kind = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 24))
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
weight = next(model.parameters())
optimizer = torch.optim.AdamW(model.parameters())
fault = Stuck(0, "rows") if kind == "stuck" else Once(0)
torch.manual_seed(rank)
try:
    with planted("mm", fault) if rank == 1 else contextlib.nullcontext():
        for step in range(1, 7):
            if (step, rank, kind) == (4, 1, "once"):
                fault.arm()
            elif (step, rank, kind) == (3, 1, "memory"):
                flip(weight, 20)
            elif (step, rank, kind) == (3, 1, "code"):
                weight.data.mul_(0.99)
            elif (step, rank, kind) == (3, 1, "error"):
                sys.modules["trainprint.guarding.calls"].DigestQueue = None
            with torch.autocast("cpu", torch.bfloat16, enabled=kind == "stuck"):
                loss = model(torch.randn(16, 32)).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
finally:
    print(f"rank {rank} took {int(optimizer.state[weight]['step'])} steps\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
