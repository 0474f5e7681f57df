"""The words of a verdict, and how several verdicts add up to one."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Protocol, TypeVar


class Next(StrEnum):
    """What the reader of a verdict should do."""

    NONE = "none"
    RETRY = "retry"
    REVIEW = "review"
    DRAIN = "drain"


class Verdict(StrEnum):
    """The members are listed from worst to best."""

    CORRUPT = "corrupt"
    NONFINITE = "nonfinite"
    NONDETERMINISTIC = "nondeterministic"
    DRIFT = "drift"
    SLOW = "slow"
    UNMET = "unmet"
    INCONCLUSIVE = "inconclusive"
    BASELINED = "baselined"
    MATCH = "match"

    @property
    def position(self) -> int:
        """A key that sorts the worst verdict first."""
        return _POSITIONS[self]


class Recurrence(StrEnum):
    """Whether a fault came back in a rerun."""

    TRANSIENT = "transient"
    PERSISTENT = "persistent"
    INTERMITTENT = "intermittent"


class Judged(Protocol):
    @property
    def verdict(self) -> Verdict: ...

    @property
    def exit_code(self) -> int: ...


J = TypeVar("J", bound=Judged)

_POSITIONS = {verdict: position for position, verdict in enumerate(Verdict)}
# A failure, bad usage, no verdict, a pass.
_EXIT_CODES_WORST_FIRST = (1, 2, 3, 0)


def severity(result: Judged) -> tuple[int, int]:
    """Sort the worst result first. The exit code leads, so that an allowed drift never hides an `inconclusive`."""
    return _EXIT_CODES_WORST_FIRST.index(result.exit_code), result.verdict.position


def worst(results: Iterable[J]) -> J:
    """Return the result that speaks for all of them. There must be at least one."""
    return min(results, key=severity)
