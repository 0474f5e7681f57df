"""Which faults a campaign plants, and on what. Needs no torch."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product

STEPS = 3
INTEGER_BITS = 4
"""Tokens and labels are damaged within these. One out of range would end a GPU's context, and the campaign with it."""
SITES = ("input", "forward", "backward", "gradient", "weight", "optimizer")
PATTERNS = ("bit", "bits", "stuck", "tile", "stride", "pair", "swap_elements", "swap_rows", "nan")
TIMINGS = ("once", "now_and_then", "late", "always", "value_range")
PRECISIONS = ("fp32", "bf16")
_TOKENS = f"hidden_size=16 num_hidden_layers=1 num_attention_heads=2 seq_len=8 vocab_size={1 << INTEGER_BITS}"
_MODELS = {
    "transformer": ("gpt2-small", f"{_TOKENS} max_position_embeddings=8"),
    "experts": ("mixtral-8x7b", f"{_TOKENS} num_key_value_heads=1 intermediate_size=16 num_local_experts=3"),
    "cnn": ("resnet18", "depths=[1,1,1,1] width=2 image_size=33"),
    "lstm": ("lstm", "hidden_size=32 seq_len=8"),
}
MODELS = tuple(_MODELS)


def overrides_of(model: str) -> list[str]:
    workload, options = _MODELS[model]
    sized = [f"workload.{option}" for option in (*options.split(), f"num_classes={1 << INTEGER_BITS}")]
    return [f"workload={workload}", f"steps={STEPS}", "batch_size=2", *sized]


@dataclass(frozen=True)
class Fault:
    site: str
    pattern: str
    timing: str
    steps: list[int]
    """At which it fires. With none, the injector only passes everything through."""
    bit: int
    """Taken modulo the element's width."""
    seed: int
    """Chooses the tensor, and the elements in it."""


def draw_faults(seed: int) -> Iterator[tuple[str, str, Fault]]:
    """Yield faults with a model and a precision. Each round has every site on every such pair once."""
    rng = random.Random(seed)
    bits = {cell: count(rng.randrange(32)) for cell in product(SITES, PRECISIONS)}
    while True:
        cells = list(product(MODELS, PRECISIONS, SITES))
        rng.shuffle(cells)
        for model, precision, site in cells:
            # Single flips are a third, and walk through every bit of each site.
            pattern = "bit" if rng.random() < 1 / 3 else rng.choice(PATTERNS[1:])
            bit = next(bits[site, precision]) if pattern == "bit" else rng.randrange(32)
            timing = rng.choice(TIMINGS)
            yield model, precision, Fault(site, pattern, timing, _steps(timing, rng), bit, rng.getrandbits(32))


def _steps(timing: str, rng: random.Random) -> list[int]:
    every = list(range(1, STEPS + 1))
    if timing in ("once", "now_and_then"):
        return sorted(rng.sample(every, 1 if timing == "once" else 2))
    return every[rng.randrange(1, STEPS) :] if timing == "late" else every
