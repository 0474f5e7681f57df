"""The result commands on 1,000 and 10,000 nodes x 500 metrics, start-up included.

SuperBench is no dependency, so the peer in each round is a process that only parses the same file with `json`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml

from benchmarks.ratios import interleaved, ratio, spread

BENCHMARKS = [f"benchmark-{number}" for number in range(10)]
METRICS = [f"{name}/metric{metric}_bw:{rank}" for name in BENCHMARKS for metric in range(10) for rank in range(5)]
RESULT = "-m trainprint result {} -d results.jsonl --output-dir out"
COMMANDS = {
    "diagnosis": "diagnosis -r rules.yaml -b baseline.json --output-file-format json --output-all --exit-zero",
    "mean baseline": "generate-baseline -sr summary.yaml",
    "fix_threshold": "generate-baseline -sr summary.yaml -dr rules.yaml",
    "summary": "summary -r summary.yaml",
}
PARSE_ONLY = ["-c", "import json\nfor line in open('results.jsonl'): json.loads(line)"]


def write_inputs(folder: Path, nodes: int) -> None:
    """Values have all 17 digits, and one in 2,000 is low enough to reject its node."""
    draw = random.Random(0)
    with (folder / "results.jsonl").open("w") as file:
        for node in range(nodes):
            values = {name: (70 if draw.random() < 0.0005 else 99) + 2 * draw.random() for name in METRICS}
            print(json.dumps({**values, "node": f"node-{node}"}), file=file)
    (folder / "baseline.json").write_text(json.dumps(dict.fromkeys(METRICS, 100.0)))
    for file_name, rule in {
        "rules.yaml": {"function": "variance", "criteria": "lambda x:x<-0.05"},
        "summary.yaml": {"statistics": ["mean", "std", "min", "max", "p50", "p90"]},
    }.items():
        rules = {name: {**rule, "categories": name, "metrics": [f"{name}/.*_bw"]} for name in BENCHMARKS}
        (folder / file_name).write_text(yaml.safe_dump({"superbench": {"rules": rules}}))


def measure(nodes: int, rounds: int) -> dict[str, float]:
    peaks: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), nodes)

        def run(name: str, words: list[str]) -> None:
            child = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL)
            _, child.returncode, usage = os.wait4(child.pid, 0)
            if child.returncode:
                raise RuntimeError(f"{name} failed")
            peaks[name] = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

        commands = {name: RESULT.format(words).split() for name, words in COMMANDS.items()} | {"parse": PARSE_ONLY}
        seconds = interleaved({name: partial(run, name, words) for name, words in commands.items()}, rounds, warmup=0)
    print(f"{nodes} nodes x {len(METRICS)} metrics")
    for name in COMMANDS:
        against = ratio(seconds[name], seconds["parse"])
        print(f"  {name}: {spread(seconds[name])} s, {against} times parsing alone, {peaks[name]:.0f} MB")
    return {name: spread(seconds[name]).median for name in COMMANDS}


def main() -> None:
    small, large = measure(1000, rounds=5), measure(10_000, rounds=2)
    print("Ten times the nodes take: " + ", ".join(f"{name} {large[name] / small[name]:.1f}x" for name in COMMANDS))


if __name__ == "__main__":
    main()
