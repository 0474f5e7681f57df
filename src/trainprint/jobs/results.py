"""How one job of a sweep ended."""

from dataclasses import dataclass

from trainprint.core.errors import TrainprintError
from trainprint.core.verdict import Verdict
from trainprint.store.records import Check, Run


@dataclass(frozen=True)
class JobResult:
    overrides: list[str]
    """The overrides that tell this job from the others of its sweep."""
    check: Check | None = None
    run: Run | None = None
    """It is set for a job that only records, and for one whose device was unavailable."""
    error: TrainprintError | None = None

    @property
    def verdict(self) -> Verdict:
        return self.check.verdict if self.check else Verdict.INCONCLUSIVE

    @property
    def exit_code(self) -> int:
        if ending := self.error or self.check:
            return ending.exit_code
        return 0 if self.run and self.run.complete and not self.run.device_fault else 3

    @property
    def message(self) -> str:
        if self.check:
            return f"{self.verdict}: {self.check.reason}"
        if self.run and self.run.device_fault:
            return f"recorded {self.run.run}, whose device is faulty: {self.run.device_fault.reason}"
        if self.run and not self.error:
            return f"recorded {self.run.run}" if self.run.complete else f"{self.run.status}: {self.run.error}"
        return f"{self.verdict}: {self.error}"
