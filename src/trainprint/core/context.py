"""What a user's training read and set around its arithmetic. It explains a difference, and is never one itself."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Context:
    files: dict[str, str] = field(default_factory=dict)
    """The hash of each data or settings file that was read, by its path."""
    indirect_files: dict[str, str] = field(default_factory=dict)
    """The same for files that a library or a data worker read. Caches and timing decide whether a run has one."""
    rewritten_files: dict[str, str] = field(default_factory=dict)
    """The hash of each file that the run read and then changed, such as a checkpoint, as the run left it."""
    variables: dict[str, bool] = field(default_factory=dict)
    """Whether each environment variable that the user's code read was set. Values may be secrets, and are not kept."""
    left_by_first_run: list[str] = field(default_factory=list)
    """The files that a rerun read and the run before it had written."""
    relaxed_flags: list[str] = field(default_factory=list)
    """The deterministic settings of torch that did not hold during the steps."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def merged_with(self, other: "Context") -> "Context":
        """Combine what two ranks of one run saw."""
        return Context(
            files=other.files | self.files,
            indirect_files=other.indirect_files | self.indirect_files,
            rewritten_files=other.rewritten_files | self.rewritten_files,
            variables=other.variables | self.variables,
            left_by_first_run=sorted({*self.left_by_first_run, *other.left_by_first_run}),
            relaxed_flags=sorted({*self.relaxed_flags, *other.relaxed_flags}),
        )
