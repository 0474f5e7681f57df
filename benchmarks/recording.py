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
from benchmarks.steps import CHECK_FREQUENCY, Steps, be_strict
from trainprint.core.plan import Plan
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.spool import Spool

TINY = ("encoder", "gpt2-small", "bert-large", "llama2-7b", "mixtral-8x7b", "resnet101", "lstm", "ctr")
FULL = ("gpt2-small", "bert-large", "resnet101", "lstm")


def tiny(folder: str) -> None:
    cases = {f"{name}, tiny": (name, {}) for name in TINY}
    cases["Llama, 4 layers of width 64"] = ("llama2-7b", {"num_hidden_layers": 4})
    for label, (name, options) in cases.items():
        count, rounds = (CHECK_FREQUENCY, 15) if name != "encoder" else (4, 5)
        bare_ms, built_in, users = Steps(folder, name, options=options).recording_cost(rounds, count)
        print(f"{label} ({bare_ms:.1f} ms a step): {built_in} times, and as your own loop {users}", flush=True)


def full(folder: str) -> None:
    """A step with norms is timed apart, and counts for one in twenty."""
    for name in FULL:
        steps = Steps(folder, name, size="full")
        recorder = steps.recorder(as_users_loop=False, check_frequency=10**9)
        rivals = {
            "bare": partial(steps.take, 1),
            "digests": partial(steps.take, 1, recorder),
            "norms": partial(steps.take, 1, steps.recorder(as_users_loop=False, check_frequency=1)),
            "user's": partial(steps.take, 1, steps.recorder(check_frequency=10**9)),
        }
        seconds = interleaved(rivals, rounds=15)
        mixed = [a + (b - a) / CHECK_FREQUENCY for a, b in zip(seconds["digests"], seconds["norms"], strict=True)]
        bare = spread(seconds["bare"]).median
        print(f"{name}, full ({bare:.2f} s a step): {ratio(mixed, seconds['bare'])} times")
        print("  as your own loop, without norms:", ratio(seconds["user's"], seconds["bare"]))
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
    steps = Steps(folder, "gpt2-small", size="full")

    def debug_mode() -> None:
        with DebugMode(), DebugMode.log_tensor_hashes(hash_fn="hash_tensor"):
            steps.take(1)

    rivals = {"bare": partial(steps.take, 1), "trainprint": steps.take_traced, "DebugMode": debug_mode}
    seconds = interleaved(rivals, rounds=9)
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
    be_strict()
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)


if __name__ == "__main__":
    main()
