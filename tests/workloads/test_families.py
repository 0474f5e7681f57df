import math
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch

from tests.workloads.harness import FAMILIES, Training, build_workload, hash_state
from tests.workloads.test_presets import SIZED
from trainprint.core.errors import UsageError

# The published checkpoints' counts. BERT's and GPT-2's are of the bare backbone; the others have an untied output
# layer over the vocabulary, where ours have a classifier.
BACKBONES = {
    "bert-base": 109_482_240,
    "bert-large": 335_141_888,
    "gpt2-small": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "llama2-7b": 6_738_415_616 - 32_000 * 4096,
    "llama2-13b": 13_015_864_320 - 32_000 * 5120,
    "llama2-70b": 68_976_648_192 - 32_000 * 8192,
    "mixtral-8x7b": 46_702_792_704 - 32_000 * 4096,
    "mixtral-8x22b": 140_620_634_112 - 32_000 * 6144,
}
WHOLE_MODELS = {
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "lstm": 4 * 1024 * (256 + 1024 + 2) + 7 * 4 * 1024 * (2 * 1024 + 2) + 1025 * 100,
    "ctr": 1_000_001 * 9 + 248 * 512 + 513 * 256 + 257 * 128 + 129 * 32 + 33 * 2,
}


@pytest.mark.parametrize(("name", "published"), (BACKBONES | WHOLE_MODELS).items())
def test_full_size_has_the_published_parameter_count(name, published):
    workload, dataset = build_workload(name, "full")
    with torch.device("meta"):
        model = workload.build_model(dataset)
    counted = model.backbone if name in BACKBONES else model
    assert sum(parameter.numel() for parameter in counted.parameters()) == published


def test_every_preset_is_counted():
    presets = {path.name.removesuffix(".yaml") for path in (files("trainprint.conf") / "workload").iterdir()}
    siblings = {name for name in presets if name.startswith(("bert", "gpt2", "llama", "mixtral", "resnet"))}
    # The presets that are sized to a card match no published model, and test_presets.py measures them.
    assert siblings <= {*BACKBONES, *WHOLE_MODELS, *SIZED}


@pytest.mark.parametrize(("precision", "emulate"), [("fp32", False), ("bf16", False), ("bf16", True)])
@pytest.mark.parametrize("name", FAMILIES)
def test_trains_every_parameter_and_repeats(name, precision, emulate):
    outcomes = []
    for _ in range(2):
        training = Training(name, precision, steps=2, emulate=emulate)
        initial = hash_state(training.model)
        losses = training.record(threads=2 if precision == "fp32" else 1)
        outcomes.append((losses, training.digests, hash_state(training.model)))
    assert outcomes[0] == outcomes[1]
    assert all(map(math.isfinite, losses))
    assert hash_state(training.model) != initial
    # DistributedDataParallel stops at a parameter with no gradient.
    assert [name for name, gradient in training.gradients.items() if gradient is None] == []


def hash_starting_points():
    """Also called in a process with other CPU kernels."""
    hashes = []
    for name in FAMILIES:
        # Heads of the real size: the rotary frequencies of small ones are too few to be vectorised.
        wide = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
        training = Training(name, **wide if name.startswith(("llama", "mixtral")) else {})
        batch = training.dataset.train.take(torch.arange(2))
        for key, tensor in {**batch.inputs, "label": batch.target}.items():
            training.model.register_buffer(f"batch_{key}", tensor)
        hashes.append(hash_state(training.model))
    return hashes


def test_initial_weights_and_data_are_the_same_on_another_instruction_set():
    script = "from tests.workloads.test_families import hash_starting_points as hashes; print(*hashes())"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    root = Path(__file__).parents[2]
    other = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True, text=True)
    assert other.stdout.split() == hash_starting_points(), other.stderr


@pytest.mark.parametrize("name", FAMILIES)
def test_initialize_overwrites_every_parameter_and_follows_the_seed(name):
    training = Training(name)
    expected = hash_state(training.model)
    for parameter in training.model.parameters():
        torch.nn.init.constant_(parameter, math.nan)
    training.workload.initialize(training.model, 1)
    assert hash_state(training.model) == expected
    training.workload.initialize(training.model, 2)
    assert hash_state(training.model) != expected


def test_a_synthetic_sample_depends_on_its_position_alone():
    _, dataset = build_workload("resnet101")
    many, one = dataset.train.take(torch.tensor([3, 8000, 5])), dataset.train.take(torch.tensor([8000]))
    assert torch.equal(many.inputs["pixel_values"][1:2], one.inputs["pixel_values"])
    assert many.target[1] == one.target
    assert not torch.equal(many.inputs["pixel_values"][0], many.inputs["pixel_values"][2])


def test_mixtral_adds_the_balancing_loss():
    plain, balanced = (Training("mixtral-8x7b", router_aux_loss_coef=weight) for weight in (0, 0.5))
    # Evenly used experts give the number that each token goes to.
    assert balanced.record()[0] - plain.record()[0] == pytest.approx(0.5 * 2, rel=0.2)
    routers = [training.gradients["backbone.layers.0.mlp.gate.weight"] for training in (plain, balanced)]
    assert not torch.equal(*routers)


def test_the_encoder_learns_the_sample_grammar():
    training = Training("encoder", "fp32", "batch_size=32", steps=60, learning_rate=3e-3)
    training.record()
    assert training.epochs[-1]["eval_accuracy"] > 0.9


def test_the_encoder_does_not_attend_to_padding():
    training = Training("encoder", dropout=0)
    block, hidden = training.model.blocks[0], torch.randn(1, 12, 32)
    mask = torch.arange(12)[None] < 5
    changed = torch.where(mask[..., None], hidden, torch.randn(1, 12, 32))
    assert torch.equal(block(hidden, mask)[:, :5], block(changed, mask)[:, :5])


@pytest.mark.parametrize("name", ["encoder", "llama2-7b"])
def test_the_chosen_attention_kernel_runs(name):
    def uses_flash(kernel):
        with torch.profiler.profile() as profile:
            Training(name, attention=kernel, dropout=0).record()
        return any("flash_attention" in event.name for event in profile.events())

    assert uses_flash("flash")
    assert not uses_flash("math")


def test_an_attention_kernel_that_cannot_run_is_refused():
    with pytest.raises(UsageError, match="attention=cudnn has no kernel"):
        Training("bert-large", attention="cudnn").record()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("encoder", {"num_attention_heads": 7}, "num_attention_heads=7 does not divide hidden_size=256"),
        ("gpt2-small", {"num_attention_heads": 5}, "does not divide hidden_size"),
        ("bert-large", {"seq_len": 513}, "exceeds max_position_embeddings=512"),
        ("llama2-7b", {"num_key_value_heads": 3}, "does not divide num_attention_heads"),
        ("llama2-7b", {"hidden_size": 12}, "even size"),
        ("mixtral-8x7b", {"num_experts_per_tok": 9}, "exceeds num_local_experts"),
        ("resnet101", {"image_size": 32}, "image_size"),
        ("lstm", {"num_layers": 0}, "num_layers"),
        ("lstm", {"num_layer": 2}, "num_layer"),
        ("ctr", {"sparse_slots": [1, 1]}, "declared twice"),
        ("ctr", {"sparse_slot": [1]}, "sparse_slot"),
    ],
)
def test_impossible_options_are_refused(name, options, cause):
    with pytest.raises(UsageError, match=cause):
        build_workload(name, **options)


def test_an_untrained_deep_resnet_stays_in_range_of_fp16_in_inference():
    training = Training("resnet101", depths=[3, 8, 36, 3])
    with torch.no_grad():
        output = training.model.eval()(**training.dataset.train.take(torch.arange(1)).inputs)
    assert training.workload.logits(output).abs().max() < 1_000
