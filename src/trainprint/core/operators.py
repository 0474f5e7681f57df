"""An operator that was found at fault, as `explain` and the guard report it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Distance:
    differing: int
    compared: int
    max_ulps: int
    """In units of the last place; for integers, the plain difference."""
    sampled: bool = False


@dataclass(frozen=True)
class Operator:
    name: str
    phase: str
    module: str | None
    source: str | None
    input_shapes: list[list[int]]
    output_shape: list[int]
    dtype: str
    difference: Distance | None = None
