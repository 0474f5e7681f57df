import itertools

import pytest
import torch

from tests.launch.jobs import recorded
from tests.workloads.harness import build_workload
from trainprint import digest
from trainprint.store.store import Store
from trainprint.store.traces import read_steps

pytestmark = pytest.mark.usefixtures("forked")
JOB = ("orchestrator=none", "workload=dist-inference", "engine.ranks=2", "steps=2", "seed=1")
KERNELS = {
    "computation_kernel": ("matmul", "addmm", "mul"),
    "communication_kernel": ("allreduce", "allgather", "alltoall"),
    "activation_kernel": ("relu", "sigmoid", "tanh"),
}


def calculate(computation, communication, activation):
    """What two ranks must have after their first step, worked out in this process."""
    workload, dataset = build_workload("dist-inference", computation_kernel=computation)
    model = workload.build_model(dataset)
    workload.initialize(model, 1)
    parts = dataset.train.take(torch.arange(24)).inputs["rows"].chunk(2)
    for layer in model.requires_grad_(False).layers:
        weight, bias = layer.computation.weight, layer.computation.bias
        a, b = (
            x * x if computation == "mul" else x @ weight if computation == "matmul" else torch.addmm(bias, x, weight)
            for x in parts
        )
        arrived = {
            "allreduce": [a + b] * 2,
            "allgather": [torch.stack([a, b])] * 2,
            "alltoall": [torch.cat([a[:6], b[:6]]), torch.cat([a[6:], b[6:]])],
        }[communication]
        parts = [getattr(torch, activation)(x) for x in arrived]
        parts = [x.mean(0) for x in parts] if communication == "allgather" else parts
    return arrived, parts


@pytest.mark.parametrize("kernels", list(itertools.product(*KERNELS.values())), ids="-".join)
def test_two_ranks_agree_with_a_calculation_in_one_process(cli, kernels):
    run = recorded(cli, *JOB, *(f"workload.{name}={kernel}" for name, kernel in zip(KERNELS, kernels, strict=True)))
    for rank, arrived, output in zip(run.ranks, *calculate(*kernels), strict=True):
        rows = dict(read_steps(Store(cli.store), rank.trace))[1].to_pylist()
        digests = {row["tensor"]: row["digest"] for row in rows}
        assert digests["layers.1.collective"] == digest(arrived).value
        assert digests["(model)"] == digest(output).value


def test_a_bad_link_is_told_from_a_bad_matmul(cli):
    first = cli("run", *JOB).json
    assert all(first["metrics"][f"step_time_{name}_ms"] > 0 for name in ("mean", "p50", "p90", "p95", "p99", "p99_9"))
    for part, is_link in (("computation", False), ("collective", True)):
        fault = ("fault.step=2", "fault.rank=1", "fault.kind=activation", f"fault.tensor=layers.1.{part}")
        check = cli("run", *JOB, *fault, "fault.bit=22").json
        assert check["verdict"] == "corrupt"
        assert (check["divergence"]["rank"], check["divergence"]["tensor"]) == (1, f"layers.1.{part}")
        assert ("links" in check["reason"]) == is_link


def test_it_runs_in_a_single_process_with_superbenchs_sizes(cli):
    run = recorded(cli, "orchestrator=none", "workload=dist-inference", "size=full", "steps=3")
    assert [run.workload[name] for name in ("batch_size", "workload.hidden_size", "action")] == [64, 1024, "infer"]
