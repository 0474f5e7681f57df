"""A finding: a mistake that one run shows by itself, with no baseline and no second run."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

Code = Literal[
    "repeated_batch",
    "repeated_epoch",
    "same_batch_on_ranks",
    "replicas_differ",
    "not_in_optimizer",
    "no_gradient",
    "never_updated",
    "gradients_not_cleared",
    "training_in_eval",
    "uninitialised",
    "untied",
]


@dataclass(frozen=True)
class Finding:
    code: str
    step: int
    """The first step that shows it."""
    tensors: list[str]
    reason: str
    advice: str

    @classmethod
    def list_from_json(cls, rows: Iterable[Mapping[str, Any]]) -> list[Self]:
        return [cls(**{name: row[name] for name in cls.__dataclass_fields__}) for row in rows]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.code}, at step {self.step}: {self.reason} {self.advice}"


def not_ignored(findings: Iterable[Finding] | None, ignored: Collection[str]) -> list[Finding]:
    return [finding for finding in findings or () if finding.code not in ignored]
