"""Every workload and precision through the whole flow: `python -m benchmarks.workloads [tiny] [full]`."""

import sys
import tempfile

from benchmarks.commands import trainprint
from benchmarks.recording import FULL, TINY


def twice(store: str, *overrides: str) -> bool:
    jobs = [trainprint("run", "-m", "orchestrator=none", *overrides, store=store)["jobs"] for _ in range(2)]
    for first, second in zip(*jobs, strict=True):
        print(f"{' '.join(first['overrides'])}: {first['verdict']}, {second['verdict']}", flush=True)
    return all([job["verdict"] for job in pair] == ["baselined", "match"] for pair in zip(*jobs, strict=True))


def main() -> int:
    parts, passed = sys.argv[1:] or ["tiny", "full"], True
    with tempfile.TemporaryDirectory() as store:
        if "tiny" in parts:
            passed &= twice(store, f"workload={','.join(TINY)}", "precision=fp32,bf16")
            passed &= twice(store, "precision=tf32,fp16,fp8")
        if "full" in parts:
            passed &= twice(store, f"workload={','.join(FULL)}", "size=full", "steps=3")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
