"""Counts the faults in a soak, and reports their rate with exact (Clopper-Pearson) 95% limits."""

from dataclasses import asdict, dataclass, field
from typing import Any


def rate(faults: int, trials: int) -> dict[str, float] | None:
    """Return the fault rate with its 95% limits, or None without trials. With no fault, the limit is one-sided."""
    from scipy.stats import binomtest

    if not trials:
        return None
    low, high = binomtest(faults, trials, alternative="two-sided" if faults else "less").proportion_ci()
    return {"rate": faults / trials, "low": float(low), "high": float(high)}


@dataclass
class Counts:
    seconds: float = 0
    training_seconds: float = 0
    runs: int = 0
    """The runs that finished, or that differed before they ended."""
    differed: int = 0
    unfinished: int = 0
    steps: int = 0
    """The steps up to each run's first difference, after which a second fault could not be seen."""
    kept: list[str] = field(default_factory=list)
    stopped_early: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"per_run": rate(self.differed, self.runs), "per_step": rate(self.differed, self.steps)}

    def describe(self) -> str:
        busy = f", {self.training_seconds / self.seconds:.0%} of it in training steps" if self.seconds else ""
        early = ", and stopped early" if self.stopped_early else ""
        words = f"Soaked for {self.seconds:,.0f} s{busy}{early}: "
        words += f"{self.differed:,} of {self.runs:,} runs differed"
        words += f", and {self.unfinished:,} did not finish." if self.unfinished else "."
        runs, steps = rate(self.differed, self.runs), rate(self.differed, self.steps)
        if runs is None or steps is None:
            return words
        if not self.differed:
            return (
                f"{words} With 95% confidence, faults are under {runs['high']:.2g} a run, {steps['high']:.2g} a step."
            )
        return (
            f"{words} That is {runs['rate']:.2g} faults a run (95% interval {runs['low']:.2g} to {runs['high']:.2g}), "
            f"and {steps['rate']:.2g} a step ({steps['low']:.2g} to {steps['high']:.2g})."
        )
