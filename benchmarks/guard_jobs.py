"""Runs `trainprint guard` on whole jobs with a planted fault: Hugging Face's Trainer, and three ranks of DDP or FSDP2.

With arguments, this module is the job: `python -m benchmarks.guard_jobs FRAMEWORK PRECISION FAULT`. It never calls
trainprint.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.faulty_operators import NowAndThen, Once, Stuck, planted

FRAMEWORKS = ("trainer", "ddp", "fsdp2")
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
FAULTS = ("none", "once", "now-and-then", "stuck")
STEPS, FAULTY_RANK = 6, 1
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1")


def job(framework: str, precision: str, kind: str) -> None:
    import transformers

    fault = {"once": Once(0), "now-and-then": NowAndThen(0, 0.1), "stuck": Stuck(0, "rows")}.get(kind)
    if isinstance(fault, Once):
        steps = itertools.count(1)
        register_optimizer_step_post_hook(lambda *_: fault.arm() if next(steps) == 3 else None)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2))
    rank = int(os.environ.get("RANK", FAULTY_RANK))
    texts = torch.randint(96, (STEPS * 4, 16), generator=torch.Generator().manual_seed(rank))
    train = with_trainer if framework == "trainer" else with_ranks
    with planted("mm", fault) if fault and rank == FAULTY_RANK else contextlib.nullcontext():
        train(model, texts, framework, precision)


def with_trainer(model: torch.nn.Module, texts: torch.Tensor, _: str, precision: str) -> None:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, max_steps=STEPS, per_device_train_batch_size=4, bf16=precision == "bf16", use_cpu=True, report_to=[]
        )
        examples = [{"input_ids": text, "labels": text} for text in texts]
        transformers.Trainer(model, settings, train_dataset=examples).train()


def with_ranks(model: torch.nn.Module, texts: torch.Tensor, framework: str, precision: str) -> None:
    dist.init_process_group("gloo")
    if framework == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in texts.split(4):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    dist.destroy_process_group()


def is_judged_rightly(framework: str, precision: str, kind: str) -> bool:
    launcher = () if framework == "trainer" else TORCHRUN
    command = [sys.executable, *launcher, "-m", "benchmarks.guard_jobs", framework, precision, kind]
    with tempfile.TemporaryDirectory() as store:
        guard = [sys.executable, "-m", "trainprint", "guard", "--json", "--store", store, "guard.every=2"]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        done = subprocess.run([*guard, "--", *command], env=variables, capture_output=True, text=True)
    verdict = json.loads(done.stdout)
    if kind == "none" or verdict["verdict"] != "corrupt":
        is_right = kind == "none" and verdict["verdict"] == "match"
    else:
        found = verdict["operator"] and (verdict["operator"]["name"], verdict["operator"]["dtype"])
        rank = 0 if framework == "trainer" else FAULTY_RANK
        is_right = found == ("aten.mm.default", DTYPES[precision]) and verdict["divergence"]["rank"] == rank
    is_right = is_right and verdict["job_exit_code"] == 0
    print(f"{framework} {precision} {kind}: {verdict['verdict']}", flush=True)
    if not is_right:
        print(f"  WRONG. {verdict['reason']}\n{done.stderr[-1000:]}", flush=True)
    return is_right


def main() -> int:
    outcomes = [is_judged_rightly(*case) for case in itertools.product(FRAMEWORKS, DTYPES, FAULTS)]
    print(f"{sum(outcomes)} of {len(outcomes)} jobs were judged rightly.")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(job(*sys.argv[1:]) if sys.argv[1:] else main())
