"""The names under which a step's settings are stored. Each value is JSON text."""

LOSS_SCALE = "loss_scale"
IN_EVAL_MODE = "in_eval_mode"
"""The modules that were called in eval mode with gradients on."""
OPTIMIZER = "optimizer"
SAMPLES = "samples"
"""With the name of an input behind it: eight hex digits for each sample of that step."""


def optimizer_setting(optimizer: int, group: int, key: str) -> str:
    return f"{OPTIMIZER}.{optimizer}.{group}.{key}"
