"""What the digest and recording cost on a GPU. `make test-gpu` ends with these ratios."""

import os
import tempfile
from collections.abc import Callable, Iterator

import torch

from benchmarks.ratios import Spread, interleaved, ratio
from benchmarks.steps import Steps, be_strict
from trainprint.digests.queue import DigestQueue

DIGESTED_BYTES, DIGESTS_A_ROUND = 256 << 20, 32
ROUNDS = 3
LOADED = {"batch_size": 8, "options": {"seq_len": 1024, "attention": "auto"}}
STEPS = {
    "GPT-2 small, 8 x 1,024 tokens, fp32": ("gpt2-small", {"size": "full", **LOADED}),
    "GPT-2 small, 8 x 1,024 tokens, bf16": ("gpt2-small", {"size": "full", "precision": "bf16", **LOADED}),
    "GPT-2 small, 1 x 128 tokens, fp32": ("gpt2-small", {"size": "full"}),
    "Llama, 4 layers of width 64": ("llama2-7b", {"options": {"num_hidden_layers": 4}}),
}


def digest_speed(device: torch.device, size: int = DIGESTED_BYTES) -> Spread:
    """Several are queued before the host waits, as in a recorded step."""
    tensor, queue = torch.rand(size // 4, device=device), DigestQueue()

    def repeat(launch: Callable[[], object]) -> list[object]:
        return [launch() for _ in range(DIGESTS_A_ROUND)]

    rivals = {
        "digest": lambda: (repeat(lambda: queue.add(tensor)), queue.drain()),
        "sum": lambda: repeat(tensor.sum)[-1].item(),
    }
    seconds = interleaved(rivals, rounds=15)
    return ratio(seconds["sum"], seconds["digest"])


def step_ratios(device: torch.device, label: str, rounds: int = ROUNDS) -> Iterator[tuple[str, str]]:
    name, changes = STEPS[label]
    with tempfile.TemporaryDirectory() as folder:
        steps = Steps(folder, name, device=str(device), **changes)
        bare_ms, built_in, users = steps.recording_cost(rounds)
        yield f"{label}: a bare step", f"{bare_ms:.1f} ms"
        yield "  recorded as a built-in workload", str(built_in)
        yield "  recorded as your own loop", str(users)
        yield "  with every operator traced", str(steps.tracing_cost(rounds))


def ratios(device: torch.device) -> Iterator[tuple[str, str]]:
    be_strict()
    yield "Digest of 256 MB, times the speed of torch.sum", str(digest_speed(device))
    for label in STEPS:
        try:
            yield from step_ratios(device, label)
        except torch.OutOfMemoryError:
            yield label, "does not fit"


if __name__ == "__main__":
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not torch.cuda.is_available():
        print("There is no GPU.")
    else:
        for row in ratios(torch.device("cuda", 0)):
            print(*row, sep=": ", flush=True)
