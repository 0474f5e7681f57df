"""Runs the real configuration, training loop and recorder in this process, where a test can look at the model."""

import functools
import hashlib
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from trainprint.core.plan import Plan
from trainprint.datasets.prepare import DataRequest, prepare
from trainprint.flows.configure import configure
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.spool import Spool, read_blocks, read_summaries
from trainprint.training import child, loop
from trainprint.training.parallelism import Parallelism
from trainprint.training.precision import build_precision

CPU = torch.device("cpu")
FAMILIES = ["encoder", "bert-large", "gpt2-small", "llama2-7b", "mixtral-8x7b", "resnet101", "lstm", "ctr"]
SMALL_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "seq_len": 12}


@functools.cache
def _settings(*words):
    return configure(words)


def _overrides(options):
    return [f"++workload.{name}={json.dumps(value)}" for name, value in options.items()]


def _prepared(settings):
    workload = settings.workload
    if workload.reads is None:
        return None
    return prepare(DataRequest(workload.reads, settings.data.train, options=workload.options))


def build_workload(name, size="tiny", train=None, **options):
    """Return the workload and its data set."""
    data = [f"data.train={train}"] if train else []
    settings = _settings(f"workload={name}", f"size={size}", *data, *_overrides(options))
    workload = child.build_workload(settings)
    return workload, workload.build_dataset(_prepared(settings), seed=1)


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


class _KeepGradients(Parallelism):
    """One process on its own. It keeps each step's gradients, which the loop then clears."""

    def wrap(self, model):
        self._model = model
        return model

    def after_optimizer_step(self, step, recorder):
        self.gradients = {name: parameter.grad for name, parameter in self._model.named_parameters()}


class Training(loop.Training):
    """The training that `trainprint record workload=NAME *words` would build. `options` are the workload's own."""

    def __init__(self, name, precision="fp32", *words, steps=1, emulate=False, **options):
        if name == "encoder":
            options = SMALL_ENCODER | options
        common = (f"workload={name}", f"precision={precision}", f"steps={steps}", "seed=1", "batch_size=4")
        settings = _settings(*common, *words, *_overrides(options))
        with mock.patch.object(loop, "build_precision", functools.partial(build_precision, emulate=emulate)):
            super().__init__(settings, child.build_workload(settings), _prepared(settings), _KeepGradients())
        self._generator = torch.get_rng_state()

    def record(self, threads=1):
        """Train, and return the losses. Afterwards there are `digests` by step, `epochs`, and the last `gradients`."""
        # Another training may have been built or run since this one was built.
        torch.set_rng_state(self._generator)
        with tempfile.TemporaryDirectory() as folder, strict_torch(threads):
            recorder = self.build_recorder(Plan(folder), Spool(folder), {})
            hooks = Hooks(recorder)
            hooks.install()
            try:
                self.run(recorder, hooks)
            finally:
                hooks.remove()
                recorder.close("complete")
            ((summary, spool),) = read_summaries(Path(folder))
            steps = [block for block in read_blocks(spool) if "loss" in block]
        self.digests = {block["step"]: block["digests"] for block in steps}
        self.epochs, self.gradients = summary.epochs, self.parallelism.gradients
        return [block["loss"] for block in steps]
