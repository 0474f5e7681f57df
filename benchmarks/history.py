"""How long the commands that list or prune take on a store with a long history.

The runs are copies of one real run, from 1,000 nodes. Beyond the first size they lack the columns that have
defaults, which makes them quicker to write and to index. `RUNS=30000` chooses the sizes.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa

from benchmarks.commands import COMMAND
from benchmarks.fleet import record
from benchmarks.ratios import spread
from trainprint.core.platform import Platform
from trainprint.core.verdict import Next, Verdict
from trainprint.store import parquet
from trainprint.store.baselines import Baselines
from trainprint.store.records import Check, Run, id_floor, new_id, time_of
from trainprint.store.store import Store, run_path

SIZES = [int(size) for size in os.environ.get("RUNS", "30000 300000").split()]
OLD_CHECKS, PLATFORMS = (1_000, 10_000), (30, 300)
NODES, ROUNDS = 1000, int(os.environ.get("ROUNDS", 3))
SLIM_COLUMNS = ["run", "name", "node", "started", "status", "fingerprint", "workload", "platform", "ranks"]
COMMANDS = {
    "runs": (0, "runs"),
    "runs --json": (0, "runs", "--json"),
    "runs --node": (0, "runs", "--node", "gpu7"),
    "a mistyped NAME@latest": (2, "show", "encodr@latest"),
    "prune with nothing to delete": (0, "prune", "--older-than", "100w"),
}


def ids_over_a_year(count: int) -> list[str]:
    end = datetime.now(UTC) - timedelta(days=2)
    return [f"{id_floor(end - timedelta(days=365 * left / count))}{left:08x}" for left in range(count, 0, -1)]


def add_runs(store: Store, model: Run, ids: list[str], nodes: int, *, is_slim: bool = False) -> None:
    table = Run.to_table([model])
    table = table.select(SLIM_COLUMNS) if is_slim else table
    for number, run_id in enumerate(ids):
        for name, value in {"run": run_id, "node": f"gpu{number % nodes}"}.items():
            table = table.set_column(table.column_names.index(name), name, pa.array([value]))
        (path := Path(store.full_path(run_path(run_id)))).write_bytes(parquet.encode_row(table))
        os.utime(path, (time_of(run_id),) * 2)


def timed(store: Store, code: int, *words: str) -> tuple[float, float, bytes]:
    """Return the command's seconds, its CPU seconds, and what it printed."""
    with tempfile.TemporaryFile() as out:
        started = time.perf_counter()
        process = subprocess.Popen([*COMMAND, *words, "--store", store.location], stdout=out, stderr=out)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        assert os.waitstatus_to_exitcode(status) == code, out.read()[-2000:]
        return seconds, usage.ru_utime + usage.ru_stime, out.read()


def report(title: str, store: Store, code: int, *words: str) -> None:
    rounds = [timed(store, code, *words)[:2] for _ in range(ROUNDS)]
    seconds, cpu = (spread(each) for each in zip(*rounds, strict=True))
    print(f"  {title}: {seconds} s; in CPU seconds {cpu}", flush=True)


def many_runs(store: Store, model: Run) -> None:
    ids, stored = ids_over_a_year(max(SIZES)), 0
    for size in sorted(SIZES):
        add_runs(store, model, ids[stored:size], NODES, is_slim=stored > 0)
        shutil.rmtree(store.full_path("index"), ignore_errors=True)
        seconds, cpu, printed = timed(store, 0, "runs", "--json")
        assert len(json.loads(printed)) == size + 1
        stored = size
        print(f"{size:,} runs. The first command builds the index: {seconds:.1f} s, or {cpu:.1f} CPU seconds")
        for title, (code, *words) in COMMANDS.items():
            report(title, store, code, *words)


def many_checks(store: Store, model: Run) -> None:
    ids, stored = ids_over_a_year(max(OLD_CHECKS)), 0
    for number in range(3):
        store.add_run(replace(model, run=new_id(), node=f"gpu{number}"))
    Path(store.full_path("checks")).mkdir(exist_ok=True)
    for size in OLD_CHECKS:
        add_runs(store, model, ids[stored:size], 3)
        for number, run_id in enumerate(ids[stored:size]):
            when = datetime.fromtimestamp(time_of(run_id), UTC)
            check = Check(run_id, when, Verdict.MATCH, Next.NONE, 0, "", model.name, f"gpu{number % 3}", run_id)
            Path(store.full_path(f"checks/{run_id}.parquet")).write_bytes(parquet.encode_row(Check.to_table([check])))
        stored = size
        timed(store, 0, "fleet", "check")
        print(f"4 nodes with {size:,} old runs, each with a check")
        report("fleet check", store, 0, "fleet", "check")


def many_platforms(store: Store, model: Run) -> None:
    """Each commit of a script is a platform of its own."""
    for number in range(1, max(PLATFORMS) + 1):
        platform = Platform(model.platform, script=os.urandom(32).hex())
        Baselines.of(store, model.workload).move(model, platform, action="inherit", provisional=False, reason="")
        if number in PLATFORMS:
            size = sum(entry.size for entry in store.files.walk("baselines"))
            print(f"{number:,} platforms: their moves take {size / 1e6:.2f} MB, or {size / number / 1000:.1f} KB each")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = record(seed := Store(f"{folder}/seed"))
        many_platforms(Store(shutil.copytree(seed.location, f"{folder}/moves")), model)
        many_checks(Store(shutil.copytree(seed.location, f"{folder}/checks")), model)
        many_runs(Store(shutil.copytree(seed.location, f"{folder}/runs")), model)


if __name__ == "__main__":
    main()
