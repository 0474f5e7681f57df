"""What the findings cost, beside storing the trace that they are drawn from: `python -m benchmarks.findings`."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import torch
from torch import nn

from benchmarks.ratios import ratio, spread
from trainprint.core.plan import Plan
from trainprint.core.platform import Platform
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.findings.nonfinite import NonfiniteSearch
from trainprint.findings.tally import Tally
from trainprint.ingest import runs
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.spool import Spool
from trainprint.recorder.watches.watches import Watches
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store

ROUNDS = 7
WATCHING = ("see_input", "backward_begins", "backward_ends", "see_gradients", "optimizer_ends", "step_ends")


def record(folder: str, layers: int, steps: int, width: int = 4) -> float:
    """Record a training, and return the milliseconds that recording took of each step.

    Its epochs repeat, so that the search for their period has all its work to do.
    """
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer, batches = torch.optim.Adam(model.parameters(), fused=True), torch.randn(50, 2, width)
    recorder = Recorder(Plan(folder), Spool(folder), PlatformReader())
    (hooks := Hooks(recorder, after_step=lambda: None)).install()
    for step in range(steps):
        model(batches[step % len(batches)]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    hooks.remove()
    recorder.close("complete")
    return float(recorder.summary.metrics["fingerprint_time_mean_ms"])


def watching(layers: int, width: int, steps: int = 200) -> tuple[float, float]:
    """Return the milliseconds of each step that the watches take, and that all of recording does."""
    spent = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            began = time.perf_counter()
            method(*args)
            spent.append(time.perf_counter() - began)

        return call

    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for name in WATCHING:
            patches.enter_context(mock.patch.object(Watches, name, timed(getattr(Watches, name))))
        whole = record(folder, layers, steps, width)
    return 1000 * sum(spent) / steps, whole


def store(folder: str) -> Run:
    draft = Run(new_id(), "loop", "node", datetime.now(UTC), "complete", WorkloadSpec(script="loop"), Platform())
    with tempfile.TemporaryDirectory() as location:
        return runs.ingest_run(Store(location), Path(folder), draft, warmup=1)


@contextmanager
def around_findings(measure: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    add, search, examine = Tally.add, NonfiniteSearch.add, runs.examine
    with (
        mock.patch.object(Tally, "add", lambda *args: measure(lambda: add(*args))),
        mock.patch.object(NonfiniteSearch, "add", lambda *args: measure(lambda: search(*args))),
        mock.patch.object(runs, "examine", lambda *args: measure(lambda: examine(*args))),
    ):
        yield


def seconds(folder: str) -> tuple[float, float]:
    """Return the time of the findings, and that of the rest of storing."""
    spent = []

    def timed(work: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        result = work()
        spent.append(time.perf_counter() - began)
        return result

    began = time.perf_counter()
    with around_findings(timed):
        store(folder)
    return sum(spent), time.perf_counter() - began - sum(spent)


def peak_bytes(folder: str) -> tuple[int, int]:
    """Return the most that the findings held at once, and the most that all of storing did."""
    kept, own_peak, whole_peak = 0, 0, 0

    def traced(work: Callable[[], Any]) -> Any:
        nonlocal kept, own_peak, whole_peak
        before, peak = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        result = work()
        after, inner_peak = tracemalloc.get_traced_memory()
        own_peak, whole_peak = max(own_peak, kept + inner_peak - before), max(whole_peak, peak, inner_peak)
        kept += after - before
        return result

    tracemalloc.start()
    with around_findings(traced):
        store(folder)
    tracemalloc.stop()
    return own_peak, whole_peak + pa.default_memory_pool().max_memory()


def main() -> None:
    torch.set_num_threads(1)
    for layers, steps in ((50, 200), (50, 2_000), (1, 20_000)):
        with tempfile.TemporaryDirectory() as folder:
            record(folder, layers, steps)
            rows = store(folder).ranks[0].tensors
            ours, rest = zip(*(seconds(folder) for _ in range(ROUNDS)), strict=True)
            own_peak, whole_peak = peak_bytes(folder)
        print(
            f"{steps:,} steps, {rows:,} rows: {spread(ours).median * 1000:.1f} ms, "
            f"{ratio([100 * each for each in ours], rest)}% of storing; "
            f"{own_peak / 1e6:.2f} MB, {own_peak / whole_peak:.1%} of its peak",
            flush=True,
        )
    for layers, width in ((50, 4), (8, 1024)):
        ours, whole = zip(*(watching(layers, width) for _ in range(3)), strict=True)
        print(
            f"watching {layers} layers of width {width:,}: {spread(ours).median:.2f} ms a step, "
            f"{ratio([100 * each for each in ours], whole)}% of recording",
            flush=True,
        )


if __name__ == "__main__":
    main()
