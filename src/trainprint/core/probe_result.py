"""What a run of the probe found."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from trainprint.core.places import Divergence

PROBE_TARGET = "trainprint.probe"
"""The `_target_` of the workload whose right answers are known."""


@dataclass(frozen=True)
class ProbeError:
    """One case's wrong answer on one rank."""

    case: str
    """The operator, the number format and the variant."""
    kind: str
    """How the error behaves: `comes and goes`, `follows a position`, `steady` or `rounding`."""
    description: str
    step: int
    rank: int
    index: list[int]
    bit: int | None
    doubt: str | None = None
    """Why this error is not evidence against the hardware. It is None for a fault."""
    senders: list[int] | None = None
    """For a collective, the ranks whose data may have come wrong."""
    is_planted: bool = False

    def divergence(self, host: str) -> Divergence:
        return Divergence(self.step, self.rank, "result", self.case, self.index, self.bit, host)


@dataclass(frozen=True)
class ProbeResult:
    seed: int
    exact: list[str] = field(default_factory=list)
    """The cases that ran, and had no wrong bit."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of the other cases says nothing."""
    errors: list[ProbeError] = field(default_factory=list)
    results: int = 0
    """How many results were compared with their right answer."""

    @property
    def faults(self) -> list[ProbeError]:
        """The errors that point to the hardware. The real ones come first, so that a drill hides none."""
        return sorted((error for error in self.errors if error.doubt is None), key=lambda error: error.is_planted)

    @property
    def passes(self) -> bool:
        return bool(self.exact) and not self.errors

    def outcomes(self) -> dict[str, str]:
        """Say what became of each case, in the order of their names. An error on any rank outweighs the rest."""
        skipped = {case: f"skipped, since {why}" for case, why in self.skipped.items()}
        wrong = {error.case: f"WRONG ({error.kind}). {error.description}" for error in reversed(self.errors)}
        return dict(sorted((dict.fromkeys(self.exact, "exact") | skipped | wrong).items()))

    @classmethod
    def merged(cls, results: Sequence[Self]) -> Self:
        """Add up the results of several ranks or rounds. A case is exact only if it was in all of them."""
        skipped = {case: why for each in results for case, why in each.skipped.items()}
        errors = [error for each in results for error in each.errors]
        others = {*skipped, *(error.case for error in errors)}
        exact = [case for case in dict.fromkeys(case for each in results for case in each.exact) if case not in others]
        return cls(results[0].seed, exact, skipped, errors, sum(each.results for each in results))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        known = ProbeError.__dataclass_fields__
        errors = [ProbeError(**{name: each[name] for name in each if name in known}) for each in fields["errors"]]
        return cls(fields["seed"], fields["exact"], fields["skipped"], errors, fields["results"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
