"""What the comparison needs of a run, whether its traces are in a store or in memory."""

from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa

from trainprint.store.records import Run


class Trace(Protocol):
    @property
    def run(self) -> Run: ...

    def steps(self, rank: int) -> Iterator[tuple[int, pa.Table]]:
        """Yield each recorded step with its rows, in execution order."""

    def final_state(self, rank: int) -> pa.Table | None:
        """Return the rows of every model's weights and buffers as the process ended, if they were kept."""

    def generator_states(self, rank: int) -> pa.Table:
        """Return a row for each random generator at each recorded step."""

    def step_settings(self, rank: int) -> pa.Table:
        """Return a row for each learning rate, loss scale or mode, at each step that changed it."""

    def verify(self) -> None:
        """Raise DamagedFileError if any part cannot be read."""
