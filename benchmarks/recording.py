"""A recorded step against a bare one: `python -m benchmarks.recording [tiny] [hooks] [full] [operators] [memory]`."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch import nn
from torch.utils._debug_mode import DebugMode

import trainprint
from benchmarks.ratios import interleaved, ratio, spread
from trainprint.core.plan import Plan
from trainprint.datasets.prepare import DataRequest, prepare
from trainprint.flows.configure import configure
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.operators import trace_operators
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.spool import Spool
from trainprint.training.child import build_workload
from trainprint.training.loop import Training
from trainprint.training.parallelism import Parallelism

TINY = ("encoder", "gpt2-small", "bert-large", "llama2-7b", "mixtral-8x7b", "resnet101", "lstm", "ctr")
FULL = ("gpt2-small", "bert-large", "resnet101", "lstm")
CHECK_FREQUENCY = 20


def build(name: str, size: str) -> Training:
    settings = configure([f"workload={name}", f"size={size}", "device=cpu"])
    reads, options = settings.workload.reads, settings.workload.options
    return Training(
        settings, build_workload(settings), reads and prepare(DataRequest(reads, options=options)), Parallelism()
    )


def steps(training: Training, count: int, recorder: Recorder | None = None, hooks: Hooks | None = None) -> None:
    batch = training.samples.take(training.positions(1))
    if recorder:
        (hooks := hooks or Hooks(recorder)).install()
    for _ in range(count):
        _, loss = training.step(batch)
        training.optimizer.zero_grad()
        if recorder:
            recorder.end_step(loss)
    if hooks:
        hooks.remove()


def recorder_of(training: Training, folder: str, **plan: object) -> Recorder:
    recorder = Recorder(Plan(folder, **{"check_frequency": CHECK_FREQUENCY, **plan}), Spool(folder), PlatformReader())
    recorder.models.adopt(training.model)
    recorder.optimizers = [training.optimizer]
    return recorder


def tiny(folder: str) -> None:
    for name in TINY:
        training = build(name, "tiny")
        count, rounds = (CHECK_FREQUENCY, 15) if name != "encoder" else (4, 5)
        recorded = partial(steps, training, count, recorder_of(training, folder))
        seconds = interleaved({"bare": partial(steps, training, count), "recorded": recorded}, rounds)
        bare_ms = spread(seconds["bare"]).median * 1000 / count
        print(
            f"{name}, tiny ({bare_ms:.1f} ms a step): {ratio(seconds['recorded'], seconds['bare'])} times", flush=True
        )


def full(folder: str) -> None:
    """A step with norms is timed apart, and counts for one in twenty."""
    for name in FULL:
        training = build(name, "full")
        recorder = recorder_of(training, folder, check_frequency=10**9)
        rivals = {
            "bare": partial(steps, training, 1),
            "digests": partial(steps, training, 1, recorder),
            "norms": partial(steps, training, 1, recorder_of(training, folder, check_frequency=1)),
        }
        seconds = interleaved(rivals, rounds=15)
        mixed = [a + (b - a) / CHECK_FREQUENCY for a, b in zip(seconds["digests"], seconds["norms"], strict=True)]
        bare = spread(seconds["bare"]).median
        print(f"{name}, full ({bare:.2f} s a step): {ratio(mixed, seconds['bare'])} times")
        # Page faults make these steps vary by more than recording costs, so the recorder's own clock is shown too.
        recorder.close("incomplete")
        share = recorder.summary.metrics["fingerprint_time_mean_ms"] / 1000 / bare
        print(f"  inside the recorder: {share:.1%} of a bare step", flush=True)


def hooks(folder: str) -> None:
    count, batch = 1000, torch.ones(16)
    model = nn.Sequential(*(nn.Identity() for _ in range(count)))
    recorder = Recorder(Plan(folder, kinds=["activation"], check_frequency=10**9), Spool(folder), PlatformReader())
    recorder.models.adopt(model)

    def recorded() -> None:
        (installed := Hooks(recorder)).install()
        model(batch)
        recorder.end_step()
        installed.remove()

    seconds = interleaved({"bare": partial(model, batch), "recorded": recorded}, rounds=101)
    extra = [(ours - bare) / count * 1e6 for ours, bare in zip(seconds["recorded"], seconds["bare"], strict=True)]
    print(f"a small activation, from the hook to the disk: {spread(extra)} microseconds")


def operators(folder: str) -> None:
    training = build("gpt2-small", "full")

    def traced() -> None:
        recorder = recorder_of(training, folder, kinds=["loss"], operators={"step": 1})
        trace_operators(recorder, installed := Hooks(recorder))
        steps(training, 1, recorder, installed)

    def debug_mode() -> None:
        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor"):
            steps(training, 1)

    seconds = interleaved(
        {"bare": partial(steps, training, 1), "trainprint": traced, "DebugMode": debug_mode}, rounds=9
    )
    for name in ("trainprint", "DebugMode"):
        print(f"gpt2-small, full, every operator, {name}: {ratio(seconds[name], seconds['bare'])} times")


def memory(folder: str) -> None:
    model, process, resident = nn.Linear(4, 4), psutil.Process(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trainprint.record(model, optimizer, store=folder) as recorder:
        for step in range(1, 100_001):
            (loss := model(torch.randn(2, 4)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(loss)
            if step in (1_000, 100_000):
                resident[f"at step {step:,}"] = process.memory_info().rss
    resident["once stored"] = process.memory_info().rss
    print("resident memory:", ", ".join(f"{size / 1e6:.0f} MB {when}" for when, size in resident.items()))


def main() -> None:
    parts: dict[str, Callable[[str], None]] = {part.__name__: part for part in (memory, hooks, tiny, operators, full)}
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)


if __name__ == "__main__":
    main()
