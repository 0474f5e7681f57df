import importlib.util

import pytest
import torch

FAMILIES = ("gpt2-small", "encoder", "resnet101", "llama2-7b", "bert-large", "mixtral-8x7b", "lstm", "ctr")
PRECISIONS = ("bf16", "fp32", "tf32", "fp16", "fp8")
# These have no layer that FP8 could take.
WITHOUT_FP8 = ("resnet101", "lstm")
CASES = [(name, each) for each in PRECISIONS for name in FAMILIES if each != "fp8" or name not in WITHOUT_FP8]
SHRUNK = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "seq_len": 16, "vocab_size": 128}
if not torch.cuda.is_available():
    # Each workload and each precision once. tests/workloads has their other pairs.
    CASES = list(zip(FAMILIES, (*PRECISIONS[:3], "fp8", "fp16", "fp32", "bf16", "fp32"), strict=True))


def assert_repeats_and_a_flip_is_placed(jobs, name, **changes):
    first = jobs.run(jobs.workload(name, **changes))
    assert first.verdict == "baselined", first.reason
    fault = {"step": 2, "kind": "weight", "index": 5, "bit": 9}
    flipped = jobs.run(jobs.workload(name, **changes, fault=fault))
    assert (flipped.verdict, flipped.recurrence) == ("corrupt", "transient"), flipped.reason
    place = flipped.divergence
    assert (place.step, place.kind, place.bit) == (2, "weight", 9) and any(place.index)
    run = jobs.store.run(first.run)
    assert run.device.name == str(jobs.device) and not run.notes and min(run.step_times_ms) > 0
    return run


@pytest.mark.parametrize(("name", "precision"), CASES)
def test_each_workload_and_precision_repeats_and_a_flip_is_placed(jobs, name, precision):
    if precision == "fp8" and not importlib.util.find_spec("torchao"):
        pytest.skip("fp8 needs torchao")
    assert_repeats_and_a_flip_is_placed(jobs, name, precision=precision, steps=3, batch_size=4)


def test_productions_kernels_repeat_and_a_flip_is_placed(jobs, device):
    """A card that cannot hold the preset, and a CPU, take the same model at a small size."""
    fits = device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > 20 << 30
    run = assert_repeats_and_a_flip_is_placed(jobs, "llama-24gb", steps=3, options={} if fits else SHRUNK)
    jobs.close()
    assert run.workload["precision"] == "bf16"


def test_a_precision_that_the_kernels_did_not_use_is_no_pass(jobs, device):
    run = jobs.record(jobs.workload("lstm", precision="tf32", steps=2), variables={"NVIDIA_TF32_OVERRIDE": "0"})
    # The variable does not reach an emulation.
    is_defeated = run.platform["precision_path"] == "native" and not torch.version.hip
    assert run.status == ("unavailable" if is_defeated else "complete"), run.error
    assert not is_defeated or "do not use TF32" in run.error


def test_ranks_repeat_under_their_collectives(jobs, device):
    """On one GPU there is one rank, which still sets NCCL up and reduces through it."""
    ranks = min(torch.cuda.device_count(), 8) if device.type == "cuda" else 2
    changes = {"device": device.type, "engine": {"name": "ddp", "ranks": ranks}, "batch_size": 2 * ranks, "steps": 3}
    check = jobs.run(jobs.workload("lstm", **changes))
    assert check.verdict == "baselined", check.reason
    platform = jobs.store.run(check.run).platform
    assert ("rank_layout" in platform) == (platform["NCCL_ALGO"] == "Ring") == (device.type == "cuda" and ranks > 1)
    assert device.type == "cpu" or platform["nccl"].startswith("2.")
