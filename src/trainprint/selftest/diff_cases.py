"""The harmless changes and the bugs of the diff campaign. diff_script.py implements each under its name."""

import itertools
import random
import sys
from dataclasses import dataclass

MODELS = ("transformer", "moe", "cnn", "lstm")
PRECISIONS = ("fp32", "bf16")
_WITH_ATTENTION = ("transformer", "moe")
_DENSE = ("transformer", "cnn", "lstm")
_ON_TWO_RANKS = ("ddp", "fsdp", "tensor_parallel", "world_size_twice", "never_reduced")
_OTHER_INSTRUCTIONS = ("ATEN_CPU_CAPABILITY=default", "MKL_CBWR=COMPATIBLE", "ONEDNN_MAX_CPU_ISA=SSE41")
# Each bug comes with one of these, as a real one comes with the change that brought it in.
_BESIDE_A_BUG = ("renamed", "own_norm", "transposed", "recomputation", "sdpa")


@dataclass(frozen=True)
class Change:
    name: str
    description: str
    models: tuple[str, ...] = MODELS
    precisions: tuple[str, ...] = PRECISIONS
    place: str | None = None
    """For a bug, a pattern that `KIND MODULE` of the first wrong tensor must match. Otherwise it is None."""


@dataclass(frozen=True)
class Reference:
    model: str
    precision: str
    seed: int


@dataclass(frozen=True)
class Trial:
    reference: Reference
    change: Change
    beside: str | None = None


def _in_last_block(module: str, kind: str = "activation") -> str:
    return rf"{kind} (blocks|layers)\.1\.{module}"


_IN_FEED_FORWARD = r"feed(\.experts\.\d)?"
_IN_LOSS = "gradient head"
_IN_OPTIMIZER = "weight .*"
CHANGES = [
    Change("renamed", "renamed modules"),
    Change("fused", "query, key and value in one matrix", _WITH_ATTENTION),
    Change("transposed", "weights stored transposed"),
    Change("sdpa", "fused attention", _WITH_ATTENTION),
    Change("own_norm", "a hand-written layer norm"),
    Change("split_sum", "a product summed in two halves"),
    Change("recomputation", "activation checkpointing"),
    Change("reordered", "the batch in another order"),
    Change("accumulation", "four micro-batches"),
    Change("other_precision", "bf16 for fp32, or fp32 for bf16"),
    Change("loss_scaling", "loss scaling"),
    Change("fused_optimizer", "fused AdamW"),
    Change("threads", "two threads"),
    Change("instructions", "another instruction set"),
    Change("compile", "torch.compile", ("transformer", "cnn")),
    Change("ddp", "DDP on two ranks"),
    Change("fsdp", "FSDP2 on two ranks"),
    Change("tensor_parallel", "tensor parallelism on two ranks", _DENSE),
    Change("epsilon", "a norm's epsilon of 1e-6 for 1e-5", place=_in_last_block("norm2")),
    Change("unbiased_variance", "a norm with the unbiased variance", place=_in_last_block("norm2")),
    Change("tanh_gelu", "GELU by tanh for the exact one", place=_in_last_block(rf"{_IN_FEED_FORWARD}\.act")),
    Change("bias_twice", "a bias added by both halves", place=_in_last_block(rf"{_IN_FEED_FORWARD}\.down")),
    Change("hidden_rounding", "a cast through fp16", MODELS, ("fp32",), _in_last_block(rf"{_IN_FEED_FORWARD}\.down")),
    Change("mask_off_by_one", "a causal mask off by one", _WITH_ATTENTION, place=_in_last_block("mixer")),
    Change("one_mask_entry", "one wrong entry in a mask", _WITH_ATTENTION, place=_in_last_block("mixer")),
    Change("attention_scale", "attention scaled by the wrong width", _WITH_ATTENTION, place=_in_last_block("mixer")),
    Change("router_weights", "expert weights not normalised", ("moe",), place=_in_last_block("feed")),
    Change("padding", "another padding mode", ("cnn",), place=_in_last_block(r"mixer\.narrow")),
    Change("batch_first", "an LSTM without batch_first", ("lstm",), place=_in_last_block(r"mixer\.lstm")),
    Change("detached", "a detached input", place=_in_last_block("norm2", "gradient")),
    Change("label_smoothing", "label smoothing of 0.001", place=_IN_LOSS),
    Change("loss_not_divided", "micro-batch losses not divided", place=_IN_LOSS),
    Change("mean_of_means", "a mean of micro-batch means", place=_IN_LOSS),
    Change("world_size_twice", "a loss divided by the ranks twice", place=_IN_LOSS),
    Change("never_reduced", "gradients never reduced over ranks", place="(gradient|weight) .*"),
    Change("clipped_while_scaled", "clipping before the loss scale is undone", place=_IN_LOSS),
    Change("gradients_kept", "gradients never cleared", place=_IN_LOSS),
    Change("decay_on_norms", "weight decay on the norms", place=r"weight .*\.norm\d"),
    Change("schedule", "a schedule that is one step late", place=_IN_OPTIMIZER),
    Change("beta", "Adam's beta2 of 0.95 for 0.999", place=_IN_OPTIMIZER),
    Change("adam_epsilon", "Adam's epsilon of 1e-6 for 1e-8", place=_IN_OPTIMIZER),
]


def draw_trials(seed: int, count: int) -> list[Trial]:
    """Try each change on `count` of the models and precisions that it fits. Each of those has a seed of its own."""
    chance = random.Random(seed)
    kinds = list(itertools.product(MODELS, PRECISIONS))
    references = [Reference(*kind, seed * len(kinds) + number) for number, kind in enumerate(kinds)]
    trials = []
    for change in CHANGES:
        fitting = [each for each in references if each.model in change.models and each.precision in change.precisions]
        by_precision = [[each for each in fitting if each.precision == precision] for precision in PRECISIONS]
        for each in by_precision:
            chance.shuffle(each)
        in_turn = [each for pair in itertools.zip_longest(*by_precision) for each in pair if each]
        trials += [
            Trial(each, change, chance.choice(_BESIDE_A_BUG) if change.place else None) for each in in_turn[:count]
        ]
    return trials


def command_of(reference: Reference, output: str, changes: list[str]) -> list[str]:
    launcher = [sys.executable]
    if set(changes) & set(_ON_TWO_RANKS):
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    if "instructions" in changes:
        launcher = ["env", *_OTHER_INSTRUCTIONS, *launcher]
    return [*launcher, "train.py", reference.model, reference.precision, str(reference.seed), output, *changes]
