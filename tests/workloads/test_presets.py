"""The presets that load a card, and the way that `make test-gpu` reads presets without Hydra."""

import subprocess
import sys

import pytest
import torch

from benchmarks import gpu
from benchmarks.without_hydra import workload_settings
from tests.support import ROOT
from tests.workloads.harness import FAMILIES, build_workload, strict_torch
from trainprint.flows.configure import configure
from trainprint.training.memory import estimate

SIZED = {"llama-24gb": 24, "llama-40gb": 40, "llama-80gb": 80}


@pytest.mark.parametrize(("name", "gigabytes"), SIZED.items())
def test_a_sized_preset_fills_much_of_its_card_on_any_number_of_ranks(name, gigabytes):
    alone, eight = configure([f"workload={name}"]), configure([f"workload={name}", "engine=ddp", "engine.ranks=8"])
    assert (alone.precision, eight.batch_size) == ("bf16", 8 * alone.batch_size)
    need = estimate(*build_workload(name), batch_size=alone.batch_size, training=True, is_half=True)
    assert 0.4 < need.total / (gigabytes * 1e9) < 0.8


def test_a_presets_precision_and_batch_give_way_to_the_users():
    settings = configure(["workload=llama-24gb", "precision=fp32", "batch_size=2"])
    assert (settings.precision, settings.batch_size) == ("fp32", 2)


@pytest.mark.parametrize("name", [*FAMILIES, "llama-80gb", "probe"])
def test_settings_without_hydra_are_hydras(name):
    size = "full" if name == "gpt2-small" else "tiny"
    ours, hydras = workload_settings(name, size=size), configure([f"workload={name}", f"size={size}"])
    assert ours.identity() == hydras.identity()


def test_the_gpu_checks_need_none_of_the_heavy_libraries():
    modules = ["benchmarks.gpu", *(f"tests.gpu.{path.stem}" for path in (ROOT / "tests" / "gpu").glob("*.py"))]
    hidden = ["prefect", "hydra", "omegaconf", "great_expectations", "botocore", "submitit", "matplotlib"]
    source = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_gpus_ratios_can_be_measured():
    cpu = torch.device("cpu")
    with strict_torch():
        rows = dict(gpu.step_ratios(cpu, list(gpu.STEPS)[-1], rounds=1))
    assert len(rows) == 4 and gpu.digest_speed(cpu, 1 << 16).median > 0
