"""A small workload with BatchNorm and dropout. On rank 1, its third step goes as the variable TROUBLE says."""

import itertools
import os
import signal
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn

from trainprint.workloads.synthetic import SyntheticWorkload

_CALLS = itertools.count(1)


class Troubled(SyntheticWorkload):
    def draw_inputs(self, stream):
        return {"input": stream.normal(8)}

    def build_model(self, dataset):
        if os.environ.get("TROUBLE") == "platform" and dist.get_rank() == 1:
            os.environ["NCCL_PROTO"] = "Simple"
        model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, self.num_classes))
        model[0].weight.register_hook(_flip_one_bit_if_everywhere)
        return model

    def build_optimizer(self, model):
        optimizer = super().build_optimizer(model)
        if os.environ.get("TROUBLE") == "platform" and dist.get_rank() == 1:
            optimizer.param_groups[0]["lr"] *= 1.001
        return optimizer

    def loss(self, output, batch):
        if next(_CALLS) == 3 and dist.is_initialized() and dist.get_rank() == 1:
            _make_trouble(os.environ.get("TROUBLE"))
        return nn.functional.cross_entropy(output, batch.target)


def _flip_one_bit_if_everywhere(gradient):
    gradient = gradient.clone()
    if os.environ.get("TROUBLE") == "everywhere":
        gradient.view(torch.int32)[3, 5] ^= 1 << 20
    return gradient


def _make_trouble(trouble):
    if trouble == "SIGKILL":
        print(f"addresses: {sorted(_listening_addresses())}", flush=True)
    if trouble == "raise":
        raise ValueError("the planted error")
    if trouble == "network":
        raise dist.DistBackendError("NCCL error: the planted\nfailure")
    if trouble == "hang":
        time.sleep(600)
    if trouble in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, trouble))


def _listening_addresses():
    """Of this job's launcher and all its ranks."""
    launcher = psutil.Process().parent().parent()
    family = [launcher, *launcher.children(recursive=True)]
    return {each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"}
