"""The digest's speed beside torch.sum, which is the read limit, and torch.hash_tensor."""

from collections.abc import Callable

import torch

from benchmarks.ratios import interleaved, ratio, spread
from trainprint.digests.cpu_kernel import CpuKernel
from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import digest

LARGE_BYTES = 256 << 20
SMALL_TENSORS = 2000


def large(device: torch.device, label: str) -> None:
    tensor = torch.rand(LARGE_BYTES // 4, device=device)
    seconds = interleaved(
        {
            "digest": lambda: digest(tensor),
            "torch.sum": lambda: tensor.sum().item(),
            "torch.hash_tensor": lambda: torch.hash_tensor(tensor).item(),
        },
        rounds=30,
    )
    ours = seconds.pop("digest")
    print(f"256 MB, {label}: {spread([LARGE_BYTES / 1e9 / each for each in ours])} GB/s")
    for rival, theirs in seconds.items():
        print(f"  times the speed of {rival}: {ratio(theirs, ours)}")


def with_avx2() -> None:
    """torch.sum is limited by memory under either instruction set, so it stays as it is."""
    tensor, kernel = torch.rand(LARGE_BYTES // 4), CpuKernel("x86-64-v3")
    rivals = {"digest": lambda: kernel.digest_spans([tensor.data_ptr(), tensor.nbytes]), "torch.sum": tensor.sum}
    seconds = interleaved(rivals, rounds=30)
    print(f"  compiled for AVX2, times the speed of torch.sum: {ratio(seconds['torch.sum'], seconds['digest'])}")


def small(device: torch.device, elements: int) -> None:
    tensors = [torch.rand(elements, device=device) for _ in range(SMALL_TENSORS)]
    queue = DigestQueue()

    def on_each(function: Callable[[torch.Tensor], object]) -> None:
        for tensor in tensors:
            function(tensor)

    seconds = interleaved(
        {
            "add": lambda: (on_each(queue.add), queue.drain()),
            "add_many": lambda: (queue.add_many(tensors), queue.drain()),
            "torch.sum": lambda: (on_each(torch.sum), tensors[0].sum().item()),
        },
        rounds=30,
    )
    for name in ("add", "add_many"):
        microseconds = spread([each * 1e6 / SMALL_TENSORS for each in seconds[name]])
        share = ratio(seconds[name], seconds["torch.sum"])
        print(f"{4 * elements} bytes, {device}, {name}: {microseconds} us a tensor, {share} of torch.sum's time")


def main() -> None:
    cpu = torch.device("cpu")
    for threads in (2, 1):
        torch.set_num_threads(threads)
        large(cpu, f"cpu, threads={threads}")
        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            with_avx2()
    for elements in (64, 1024):
        small(cpu, elements)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        large(accelerator, str(accelerator))
        small(accelerator, 1024)


if __name__ == "__main__":
    main()
