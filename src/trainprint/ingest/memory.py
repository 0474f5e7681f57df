"""A run whose trace stays in memory, for comparing without a store."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from trainprint.ingest.runs import complete_run
from trainprint.ingest.traces import TraceBuilder
from trainprint.recorder.sink import MemorySink
from trainprint.store.records import Run
from trainprint.store.traces import RNG_SCHEMA, SETTINGS_SCHEMA, split_by_step


@dataclass(frozen=True)
class MemoryTrace:
    """The trace of one process."""

    run: Run
    rows: list[pa.Table]
    generators: list[pa.Table]

    def steps(self, rank: int) -> Iterator[tuple[int, pa.Table]]:
        return split_by_step(self.rows)

    def final_state(self, rank: int) -> pa.Table | None:
        return None

    def generator_states(self, rank: int) -> pa.Table:
        return pa.concat_tables([RNG_SCHEMA.empty_table(), *self.generators])

    def step_settings(self, rank: int) -> pa.Table:
        return SETTINGS_SCHEMA.empty_table()

    def verify(self) -> None:
        pass


def ingest_in_memory(sink: MemorySink, draft: Run) -> MemoryTrace:
    rows: list[pa.Table] = []
    generators: list[pa.Table] = []
    result = TraceBuilder(sink.summary, rows.append, generators.append).build(sink.blocks)
    return MemoryTrace(complete_run(draft, [result], warmup=0), rows, generators)
