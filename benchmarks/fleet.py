"""`fleet check` of 1,000 and 10,000 stored nodes, 1% of them bad, and what a matching run adds to the store.

The nodes are copies of one real run of the default workload. Each bad one has a trace of its own, with one wrong bit.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from benchmarks.ratios import spread
from trainprint.store import parquet
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store, hashed_path, run_path

COMMAND = [sys.executable, "-m", "trainprint"]
FLEETS = {
    "1,000 nodes": (1_000, parquet.encode_row),
    "10,000 nodes": (10_000, parquet.encode_row),
    "10,000 nodes whose runs the first release stored": (10_000, parquet.encode),
}
ROUNDS = int(os.environ.get("ROUNDS", 3))


def record(store: Store) -> Run:
    subprocess.run(
        [*COMMAND, "record", "orchestrator=none", "--store", store.location], check=True, capture_output=True
    )
    return store.find_run("latest")


def size_of(store: Store) -> int:
    return sum(entry.size for entry in store.files.walk(""))


def with_a_wrong_bit(store: Store, run: Run, chance: random.Random) -> Run:
    """From a random tensor on, every digest differs, as after a real fault."""
    trace = store.read_table(hashed_path("traces", run.ranks[0].trace))
    digests, kinds = trace["digest"].to_pylist(), trace["kind"].to_pylist()
    first = chance.choice([row for row, kind in enumerate(kinds) if kind == "gradient"])
    for row in range(first, len(digests)):
        if kinds[row] != "input":
            digests[row] = digests[row][:-1] + bytes([digests[row][-1] ^ 1])
    column = trace.schema.get_field_index("digest")
    trace = trace.set_column(column, trace.field(column), pa.array(digests, trace.field(column).type))
    name = chance.randbytes(32).hex()
    store.files.create(hashed_path("traces", name), parquet.encode(trace))
    return replace(run, fingerprint=name, ranks=[replace(run.ranks[0], trace=name, fingerprint=name)])


def fill(store: Store, model: Run, nodes: int, encode: Callable[[pa.Table], bytes]) -> list[str]:
    """The bad nodes."""
    chance, bad = random.Random(nodes), []
    for number in range(nodes):
        run = replace(model, run=new_id(), node=f"gpu{number:05}")
        if number % 100 == 50:
            run = with_a_wrong_bit(store, run, chance)
            bad.append(run.node)
        Path(store.full_path(run_path(run.run))).write_bytes(encode(Run.to_table([run])))
    return bad


def check(store: Store, bad: list[str], *, is_first: bool) -> tuple[float, float, float]:
    """Seconds, peak megabytes, CPU seconds. A store's first check has no index, and finds its baseline by a vote."""
    for folder in ("fleets", "baselines", "receipts", "judged", "states", "index") if is_first else ():
        shutil.rmtree(store.full_path(folder), ignore_errors=True)
    with tempfile.TemporaryFile() as out:
        started = time.perf_counter()
        process = subprocess.Popen([*COMMAND, "fleet", "check", "--json", "--store", store.location], stdout=out)
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - started
        out.seek(0)
        assert json.load(out)["drain"] == bad
    return seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seed = Store(f"{folder}/seed")
        model, before = record(seed), size_of(seed)
        stores = {title: Store(shutil.copytree(seed.location, f"{folder}/{title}")) for title in FLEETS}
        record(seed)
        print(f"a matching run adds {(size_of(seed) - before) / 1000:.1f} KB to the store")
        bad = {title: fill(store, model, *FLEETS[title]) for title, store in stores.items()}
        figures = defaultdict(list)
        for _ in range(ROUNDS):
            for title, store in stores.items():
                figures[f"{title}, the first check"].append(check(store, bad[title], is_first=True))
                if FLEETS[title][1] is parquet.encode_row:
                    figures[f"{title}, a later check"].append(check(store, bad[title], is_first=False))
    for title, rounds in figures.items():
        seconds, megabytes, cpu = zip(*rounds, strict=True)
        print(f"{title}: {spread(seconds)} s, at most {max(megabytes):.0f} MB; in CPU seconds {spread(cpu)}")


if __name__ == "__main__":
    main()
