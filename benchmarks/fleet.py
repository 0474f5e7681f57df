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
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from benchmarks.ratios import ratio, spread
from trainprint.store import parquet
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store, hashed_path, run_path

COMMAND = [sys.executable, "-m", "trainprint"]
SIZES = (1_000, 10_000)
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


def fill(store: Store, model: Run, nodes: int) -> list[str]:
    """The bad nodes."""
    chance, bad = random.Random(nodes), []
    for number in range(nodes):
        run = replace(model, run=new_id(), node=f"gpu{number:05}")
        if number % 100 == 50:
            run = with_a_wrong_bit(store, run, chance)
            bad.append(run.node)
        Path(store.full_path(run_path(run.run))).write_bytes(parquet.encode_row(Run.to_table([run])))
    return bad


def check(store: Store, bad: list[str]) -> tuple[float, float, float]:
    """Seconds, peak megabytes, CPU seconds. Each check is the store's first, and finds its baseline by a vote."""
    for folder in ("fleets", "baselines"):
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
        stores = {nodes: Store(shutil.copytree(seed.location, f"{folder}/{nodes}")) for nodes in SIZES}
        record(seed)
        print(f"a matching run adds {(size_of(seed) - before) / 1000:.1f} KB to the store")
        bad = {nodes: fill(store, model, nodes) for nodes, store in stores.items()}
        rounds = [{nodes: check(store, bad[nodes]) for nodes, store in stores.items()} for _ in range(ROUNDS)]
    seconds = {nodes: [each[nodes][0] for each in rounds] for nodes in SIZES}
    for nodes in SIZES:
        print(f"{nodes:,} nodes: {spread(seconds[nodes])} s, at most {max(each[nodes][1] for each in rounds):.0f} MB")
        print(f"  in CPU seconds: {spread([each[nodes][2] for each in rounds])}")
    print(f"ten times the nodes take {ratio(seconds[SIZES[1]], seconds[SIZES[0]])} times as long")


if __name__ == "__main__":
    main()
