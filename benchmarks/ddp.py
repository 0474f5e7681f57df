"""A step of engine=ddp, with all its fingerprinting, beside that of a plain DDP script. Two ranks train the encoder.

Both are timed by the wall clock from outside the step, so that batching, scoring and evaluation count too.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.ratios import ratio, spread
from trainprint.core.settings import Settings
from trainprint.datasets.checks import checked_data
from trainprint.flows.configure import configure
from trainprint.launch.execution import Execution
from trainprint.store import parquet
from trainprint.store.store import Store

RANKS, STEPS, WARMUP, ROUNDS = 2, 24, 3, 4


def ours(settings: Settings, store: Store) -> float:
    seen: dict[int, float] = {}
    with Execution(settings) as execution:
        execution.train(checked_data(settings, store), lambda step, _: seen.setdefault(step, time.perf_counter()))
        run = execution.store(store)
    assert run.complete, run.error
    first, last = min(step for step in seen if step >= WARMUP), max(seen)
    return (seen[last] - seen[first]) / (last - first)


def plain(settings: Settings, store: Store) -> float:
    import torch.multiprocessing

    data = checked_data(settings, store)
    assert data is not None
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(plain_rank, (settings, data.content, Path(folder)), nprocs=RANKS)
        return float(Path(folder, "seconds").read_text())


def plain_rank(rank: int, settings: Settings, content: bytes, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    from trainprint.training.child import build_workload

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    workload = build_workload(settings)
    dataset = workload.build_dataset(parquet.decode(content, "the data"), 0)
    model = workload.build_model(dataset)
    workload.initialize(model, 0)
    optimizer, parallel = workload.build_optimizer(model), torch.nn.parallel.DistributedDataParallel(model)
    assert settings.batch_size and dataset.evaluation
    steps_per_epoch = len(dataset.train) // settings.batch_size
    for step in range(1, STEPS + 1):
        batch = dataset.train.take(torch.randperm(len(dataset.train))[: settings.batch_size // RANKS])
        workload.loss(parallel(**batch.inputs), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == WARMUP:
            began = time.perf_counter()
        if step % steps_per_epoch == 0 and step < STEPS:
            with torch.no_grad():
                model.eval()(**dataset.evaluation.take(torch.arange(rank, len(dataset.evaluation), RANKS)).inputs)
            model.train()
    if rank == 0:
        Path(folder, "seconds").write_text(str((time.perf_counter() - began) / (STEPS - WARMUP)))
    dist.destroy_process_group()


def main() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    settings = configure(["engine=ddp", f"engine.ranks={RANKS}", f"steps={STEPS}", "device=cpu"])
    seconds: dict[str, list[float]] = {"ours": [], "plain": []}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(ROUNDS):
            for rival in (ours, plain)[:: -1 if turn % 2 else 1]:
                seconds[rival.__name__].append(rival(settings, Store(folder)))
    print(f"a plain DDP step on {RANKS} ranks: {spread([1000 * each for each in seconds['plain']])} ms")
    print(f"engine=ddp takes {ratio(seconds['ours'], seconds['plain'])} times as long (target: at most 1.10)")


if __name__ == "__main__":
    main()
