"""Builds a workload from its YAML file and trains it in this process, with nothing recorded."""

import hashlib
from contextlib import contextmanager
from importlib.resources import files

import torch
from hydra.utils import get_class
from omegaconf import OmegaConf

from trainprint.datasets.prepare import DataRequest, prepare
from trainprint.training.precision import build_precision

CPU = torch.device("cpu")
FAMILIES = ["encoder", "bert-large", "gpt2-small", "llama2-7b", "mixtral-8x7b", "resnet101", "lstm", "ctr"]
SMALL_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "seq_len": 12}

OmegaConf.register_new_resolver("at_tiny", lambda tiny, full: tiny, replace=True)
OmegaConf.register_new_resolver("at_full", lambda tiny, full: full, replace=True)


def read_config(name, size):
    text = (files("trainprint.conf") / "workload" / f"{name}.yaml").read_text()
    config = OmegaConf.create(text.replace("by_size:", f"at_{size}:"))
    parents = config.pop("defaults", None)
    return OmegaConf.merge(read_config(parents[0], size), config) if parents else config


def build_workload(name, size="tiny", train=None, **overrides):
    """The workload and its data set."""
    options = OmegaConf.to_container(OmegaConf.merge(read_config(name, size), overrides), resolve=True)
    target, reads = options.pop("_target_"), options.pop("reads", None)
    del options["revision"], options["presets"]
    workload = get_class(target)(**options)
    prepared = prepare(DataRequest(reads, train, options=options)) if reads else None
    return workload, workload.build_dataset(prepared, seed=1)


def hash_state(model):
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(tensor.detach().numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def strict_torch(threads=1):
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        torch.use_deterministic_algorithms(before[1])


class Training:
    def __init__(self, name, precision="fp32", *, emulate=False, seed=1, batch_size=4, **overrides):
        small = SMALL_ENCODER if name == "encoder" else {}
        self.workload, self.dataset = build_workload(name, **small | overrides)
        self.precision = build_precision(precision, CPU, emulate=emulate)
        model = self.workload.build_model(self.dataset)
        self.workload.initialize(model, seed)
        self.model = self.precision.prepare(model)
        self.optimizer = self.workload.build_optimizer(self.model)
        self.batch_size = batch_size
        torch.manual_seed(seed)

    def step(self, number):
        positions = (torch.arange(self.batch_size) + number * self.batch_size) % len(self.dataset.train)
        batch, scaler = self.dataset.train.take(positions), self.precision.scaler
        self.optimizer.zero_grad()
        with self.precision.scope():
            with self.precision.autocast():
                loss = self.workload.loss(self.model(**batch.inputs), batch)
            scaler.scale(loss).backward()
            scaler.step(self.optimizer)
            scaler.update()
        self.precision.verify()
        return loss.item()

    def run(self, steps, start=0, threads=1):
        with strict_torch(threads):
            return [self.step(number) for number in range(start, steps)]

    def evaluate(self):
        batch = self.dataset.evaluation.take(torch.arange(len(self.dataset.evaluation)))
        with strict_torch(), torch.no_grad(), self.precision.scope(), self.precision.autocast():
            logits = self.workload.logits(self.model.eval()(**batch.inputs))
        return self.workload.score(logits.float(), batch.target)
