"""What the findings are drawn from, and how they name many tensors in one line."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainprint.core.facts import Facts
from trainprint.findings.tally import Tally

_MAX_NAMED = 3


@dataclass(frozen=True)
class RankEvidence:
    rank: int
    tally: Tally
    facts: Facts


def listed(names: Sequence[str]) -> str:
    quoted = [f"'{name}'" for name in names[:_MAX_NAMED]]
    if len(names) > _MAX_NAMED:
        quoted.append(f"{len(names) - _MAX_NAMED:,} more")
    return quoted[0] if len(quoted) == 1 else f"{', '.join(quoted[:-1])} and {quoted[-1]}"
