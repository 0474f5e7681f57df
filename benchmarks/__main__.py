"""Runs the named benchmarks, or all, each in a fresh process: `python -m benchmarks [NAME ...]`."""

import subprocess
import sys
from pathlib import Path

_NOT_BENCHMARKS = (
    "__init__",
    "__main__",
    "ratios",
    "steps",
    "without_hydra",
    "commands",
    "faulty_operators",
    "in_process_guard",
    "bare_training",
    "pretrained_training",
)


def main() -> int:
    known = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if path.stem not in _NOT_BENCHMARKS)
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. The known ones: {', '.join(known)}.")
    failed = False
    for name in sys.argv[1:] or known:
        print(f"\n== {name}", flush=True)
        failed |= subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
