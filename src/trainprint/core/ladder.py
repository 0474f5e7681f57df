"""What the training process and `diff` must agree on: the rungs, the size of the noise, and the form of a sketch."""

import hashlib
from typing import Literal

Rung = Literal["native", "fp64"]
"""A training as it is, or with every floating-point number promoted to fp64."""

ROUNDING = {"fp64": 2.0**-52, "fp32": 2.0**-23, "tf32": 2.0**-12, "fp16": 2.0**-12, "bf16": 2.0**-9, "fp8": 2.0**-5}
"""The relative size of the noise that stands for rounding in each precision."""
PRECISION_OF_DTYPE = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
SKETCH_FILE = "sketches-{rank}.json"
STEPS_IN_FULL = 20

SKETCH_SIZE = 64
POOLED_SIZE = 32
PERIOD = 2**31 - 1


def _frequency(label: str) -> int:
    return int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little") % PERIOD


# Stored sketches depend on these numbers, so they must never change.
ROW_FREQUENCIES = [_frequency(f"trainprint sketch {number}") for number in range(SKETCH_SIZE // 2)]
COLUMN_FREQUENCIES = ROW_FREQUENCIES[::-1]
"""They are those of the rows in reverse, so that transposing a matrix reverses its sketch."""


def coarsest(*precisions: str) -> str:
    return max(precisions, key=ROUNDING.__getitem__)


def precision_of(dtype: str) -> str:
    return "fp8" if dtype.startswith("float8") else PRECISION_OF_DTYPE.get(dtype, "fp64")


def is_sketched(count: int) -> bool:
    """Say whether a training's `count`th step is sketched. Later steps are left out, apart from powers of two."""
    return count <= STEPS_IN_FULL or count.bit_count() == 1
