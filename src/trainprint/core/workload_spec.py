"""A run's workload: the settings that are meant to decide its bits. Each workload has baselines of its own."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from trainprint.core.plan import KINDS


def key_of(fields: Mapping[str, Any]) -> str:
    """Hash the fields. Unset ones are left out, so that a setting added by a later release moves no key."""
    known = {name: value for name, value in fields.items() if value is not None}
    return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:24]


class WorkloadSpec(dict[str, Any]):
    """A mapping, since each model brings its own options. It is not changed once it is made.

    What decides a verdict is read through the properties.
    """

    @classmethod
    def describe(
        cls,
        subject: Mapping[str, Any],
        *,
        determinism: str,
        threads: int | None,
        ranks: int,
        first_step: int,
        check_frequency: int,
        every: int,
        kinds: Iterable[str] | None,
    ) -> Self:
        """Describe a built-in workload, a script or a user's loop. `subject` holds the fields that only it has."""
        return cls(
            subject,
            determinism=determinism,
            threads=threads,
            ranks=ranks,
            first_step=first_step,
            check_frequency=check_frequency,
            every=every,
            kinds=None if kinds is None else sorted(set(kinds)),
        )

    @cached_property
    def key(self) -> str:
        return key_of(self)

    @cached_property
    def job_key(self) -> str:
        """The key, without what a script's run learns only once it trains. A run that failed early has it too."""
        return key_of(self | {"ranks": None, "recorded_ranks": None}) if self.is_script else self.key

    @property
    def is_script(self) -> bool:
        """The training loop is the user's, in a script or under `trainprint.record`."""
        return "script" in self

    @property
    def is_probe(self) -> bool:
        """Its right answers are known, so it has no baseline."""
        return bool(self.get("known_answers"))

    @property
    def needs_no_baseline(self) -> bool:
        return self.is_probe or bool(self.get("guarded"))

    @property
    def is_strict(self) -> bool:
        return self.get("determinism") == "strict"

    @property
    def ranks(self) -> int:
        return self.get("ranks") or 1

    @property
    def every(self) -> int:
        return self.get("every") or 1

    @property
    def kinds(self) -> set[str]:
        """The kinds of tensor that were recorded."""
        return set(self.get("kinds") or KINDS)

    def changes_to(self, other: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Map each field that differs to its value here and its value in `other`."""
        names = dict.fromkeys([*self, *other])
        return {name: [self.get(name), other.get(name)] for name in names if self.get(name) != other.get(name)}
