"""The answer of `diff`: whether two trainings differ by rounding, and if not, where they first differ."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

Result = Literal["equal", "rounding", "precision", "different", "inconclusive"]
_EXIT_CODES = {"equal": 0, "rounding": 0, "precision": 1, "different": 1, "inconclusive": 3}


@dataclass(frozen=True)
class TensorError:
    """A tensor's relative error between the two sides, and the largest that rounding explains."""

    step: int | None
    kind: str
    tensor: str
    module: str
    error: float | None = None
    """It is None for a tensor that could not be paired, or whose bits alone were compared."""
    tolerance: float | None = None
    rung: str | None = None
    source: str | None = None
    """The file and line of the module, or of the call to it."""


@dataclass(frozen=True)
class Diff:
    result: Result
    reason: str
    first: TensorError | None = None
    resolution: float | None = None
    """The smallest relative error that would have been seen in a typical gradient of the first step."""
    tensors: list[TensorError] = field(default_factory=list)
    """Those of the step of `first`, or else of the first step, on each rung. Unpaired tensors follow."""
    notes: list[str] = field(default_factory=list)
    report: str | None = None
    runs: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.result]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        first = fields["first"] and TensorError(**fields["first"])
        tensors = [TensorError(**each) for each in fields["tensors"]]
        return cls(**{**fields, "first": first, "tensors": tensors})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
