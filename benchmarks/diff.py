"""What `diff` costs and says on pretrained models: `python -m benchmarks.diff [MODEL ...]`. It downloads them."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import COMMAND
from trainprint.store.sketches import read_sketches
from trainprint.store.store import Store

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
TRAINING = [sys.executable, str(Path(__file__).with_name("pretrained_training.py"))]


def timed(command: list[str]) -> tuple[str, float]:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return done.stdout, time.perf_counter() - started


def measure(model: str, folder: str) -> None:
    def trainprint(words: list[str], *arguments: str) -> tuple[dict[str, Any], float]:
        output, seconds = timed([*COMMAND, *words, "--json", "--store", folder, "--", *TRAINING, model, *arguments])
        return json.loads(output), seconds

    # The first run may download the model.
    timed([*TRAINING, model, "eager"])
    _, bare = timed([*TRAINING, model, "eager"])
    recorded, seconds = trainprint(["record", "orchestrator=none", "threads=2", "calibrate=true"], "eager")
    print(f"{model}: the script alone takes {bare:.0f} s, and calibrating it {seconds:.0f} s")
    for rung in ("native", "fp64"):
        size = sum(path.stat().st_size for path in Path(folder, "sketches").glob(f"*/{rung}*.parquet"))
        sketches = read_sketches(Store(folder), recorded["run"], rung)
        # The input of a module is nearly always the output of another, and is not counted again.
        count = sum(key.kind != "input" for key in sketches.rows)
        print(f"  {rung}: {size / 1e6:.1f} MB, or {size / count:.0f} bytes for each tensor and step")
    for arguments in (["sdpa"], ["sdpa", "bug"]):
        diff, seconds = trainprint(["diff", recorded["run"]], *arguments)
        print(f"  {' '.join(arguments)}: {seconds:.0f} s, {seconds / bare:.1f} times the script: {diff['result']}")
        print(f"    resolution {diff['resolution']:.1e}. {diff['reason']}", *diff["notes"], flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as store:
            measure(name, store)
