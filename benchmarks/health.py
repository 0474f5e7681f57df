"""How long the whole `health` command takes, on a short history and on a long one of a large fleet."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.ratios import interleaved, ratio, spread
from trainprint.core.places import Device
from trainprint.core.verdict import Next, Verdict
from trainprint.store import parquet
from trainprint.store.fleets import add_fleet
from trainprint.store.records import Check, new_id
from trainprint.store.store import Store
from trainprint.verdicts.saved_states import save_check

SIZES = {"1 node, 8 verdicts": (1, 8, 0), "1,000 nodes, 100,000 verdicts and 50 fleet checks": (1_000, 100_000, 50)}
FLOOR = "the floor, a Python that only imports pyarrow.parquet"
GPUS, ROUNDS = 8, 15


def passed(number: int, nodes: int, check_id: str) -> Check:
    node, gpu = divmod(number % (nodes * GPUS), GPUS)
    device = Device(f"cuda:{gpu}", "H100", f"{node:032}-{gpu}", f"0000:{gpu:02x}:00.0")
    reason = "Every digest equals the baseline's."
    check = Check(check_id, datetime.now(UTC), Verdict.MATCH, Next.NONE, 0, reason, "encoder", f"gpu{node}")
    return replace(check, run=new_id(), device=device)


def fill(store: Store, nodes: int, verdicts: int, fleet_checks: int) -> None:
    for _ in range(fleet_checks):
        fleet_id = new_id()
        add_fleet(store, [passed(number, nodes, fleet_id) for number in range(nodes * GPUS)])
    Path(store.full_path("checks")).mkdir(parents=True)
    for number in range(verdicts):
        check = passed(number, nodes, new_id())
        Path(store.full_path(f"checks/{check.check}.parquet")).write_bytes(parquet.encode_row(Check.to_table([check])))
    started = time.perf_counter()
    store.add_check(check := passed(0, nodes, new_id()))
    save_check(store, check)
    print(f"  saving the states of a store that had none took {time.perf_counter() - started:.1f} s, once")


def main() -> None:
    def command(*words: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as folder:
        rivals = {FLOOR: command("-c", "import pyarrow.parquet")}
        for number, (title, size) in enumerate(SIZES.items()):
            print(f"filling a store with {title}")
            fill(store := Store(f"{folder}/{number}"), *size)
            rivals[title] = command("-m", "trainprint", "health", "--node", "gpu0", "--store", store.location)
        seconds = interleaved(rivals, ROUNDS)
    for title, own in seconds.items():
        print(f"{title}: {spread(own)} s, or {ratio(own, seconds[FLOOR])} times the floor")


if __name__ == "__main__":
    main()
