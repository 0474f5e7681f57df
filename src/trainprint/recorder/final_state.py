"""The weights and buffers of every model when the training's process ends. They are kept beside the fingerprint."""

from collections.abc import Sequence
from typing import Any

from trainprint.recorder.blocks import Block, Keys
from trainprint.recorder.names import Model, Named


def final_state(step: int, models: Sequence[Model], loose: Named) -> dict[str, Any]:
    """Return a block with each tensor once, under the name that the first of `models` to hold it gives it."""
    keys = Keys()
    block = Block(step, keys, kinds=frozenset({"weight", "buffer"}), with_stats=True)
    seen: set[int] = set()
    for model in models:
        if model.root() is not None:
            model.scan()
    named = {
        "weight": [*(pair for model in models for pair in model.parameters()), *loose],
        "buffer": [pair for model in models for pair in model.buffers()],
    }
    for kind, pairs in named.items():
        for name, tensor in pairs:
            if id(tensor) not in seen:
                seen.add(id(tensor))
                block.add(kind, name, tensor)
    return {**block.drain(), "keys": keys.take_unwritten(), "step": step}
