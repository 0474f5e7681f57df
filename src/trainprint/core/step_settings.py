"""The names under which a step's settings are stored. Each value is JSON text."""

LOSS_SCALE = "loss_scale"
IN_EVAL_MODE = "in_eval_mode"
"""The modules that were called in eval mode with gradients on."""
OPTIMIZER = "optimizer"


def optimizer_setting(optimizer: int, group: int, key: str) -> str:
    return f"{OPTIMIZER}.{optimizer}.{group}.{key}"
