"""The option types that several workloads share, with their limits."""

from typing import Annotated

from pydantic import Field

Size = Annotated[int, Field(gt=0, le=2**20)]
Depth = Annotated[int, Field(gt=0, le=1_000)]
Count = Annotated[int, Field(gt=0, le=2**31)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
LearningRate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def require_divides(options: object, divisor: str, dividend: str) -> None:
    small, large = getattr(options, divisor), getattr(options, dividend)
    if large % small:
        raise ValueError(f"{divisor}={small} does not divide {dividend}={large}")
