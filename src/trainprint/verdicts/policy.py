"""The settings by which runs are judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from trainprint.core.settings import BaselineSettings, CheckSettings, Expectations, Settings

# A fleet's default limit is meant for peers that were timed side by side. A baseline was timed on another day.
_DEFAULT_SLOWDOWN_WITHOUT_PEERS = 1.0


@dataclass(frozen=True)
class Policy:
    baseline: BaselineSettings = field(default_factory=BaselineSettings)
    check: CheckSettings = field(default_factory=CheckSettings)
    expectations: Expectations = field(default_factory=Expectations)
    needs_second_node: bool = False
    """A node may not pass on its own word. Fleets ask for this, and a single machine cannot."""
    max_slowdown_without_peers: float | None = None
    """If set, it replaces `check.max_slowdown` where only the baseline's timings are there to compare with."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.baseline, settings.check, settings.expectations)

    @classmethod
    def of_fleet(cls, settings: Settings, overrides: Sequence[str]) -> Self:
        """`overrides` are the user's own, without the fleet's defaults."""
        is_chosen = any(word.lstrip("+").startswith("check.max_slowdown=") for word in overrides)
        without_peers = None if is_chosen else _DEFAULT_SLOWDOWN_WITHOUT_PEERS
        return cls(settings.baseline, settings.check, settings.expectations, True, without_peers)
