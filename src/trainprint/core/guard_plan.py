"""What the guard in a training process is told. It travels as JSON, and needs only the standard library."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from trainprint.core.errors import UsageError

# Set for every process of a guarded command to the folder of the plan.
GUARD_VARIABLE = "TRAINPRINT_GUARD"
DEFAULT_BUDGET = 0.01
_FILE = "plan.json"


@dataclass(frozen=True)
class GuardPlan:
    name: str
    node: str
    budget: float = DEFAULT_BUDGET
    every: int | None = None
    """Check each Nth step, whatever that costs."""
    on_fault: str = "report"
    command: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.time)
    store: str = ""
    folder: str = ""
    """Where each process writes its report."""

    def __post_init__(self) -> None:
        if isinstance(self.budget, bool) or not isinstance(self.budget, int | float) or not 0 < self.budget <= 1:
            raise UsageError(
                f"the guard's budget is a share of the job's time, above 0 and at most 1, not {self.budget!r}. "
                "One percent is 0.01."
            )
        if self.every is not None and (type(self.every) is not int or self.every < 1):
            raise UsageError(f"the guard's 'every' is a whole number of steps from 1, not {self.every!r}")
        if self.on_fault not in ("report", "stop"):
            raise UsageError(f"the guard's 'on_fault' is 'report' or 'stop', not {self.on_fault!r}")

    def save(self) -> None:
        Path(self.folder, _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        return cls(**json.loads(Path(folder, _FILE).read_text()))
