"""How long a real server takes over each page, at 1,000 nodes and 30 nights.

One store has a fleet check a night, with eight GPUs a node. In the other, each node ran `run` by itself every night.
The verdicts and runs are copies of real ones. Only the last night has its runs, since a page reads no others.
"""

import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil

from benchmarks.fleet import COMMAND
from benchmarks.ratios import spread
from trainprint.core.places import Device
from trainprint.report import addresses
from trainprint.store import parquet
from trainprint.store.check_index import index_judgement, read_index
from trainprint.store.columns import Record
from trainprint.store.fleets import add_fleet
from trainprint.store.records import Check, id_floor, new_id
from trainprint.store.saved_states import ALL_NODES, SavedState, folder_of, state_files, write_states
from trainprint.store.store import Store, run_path
from trainprint.verdicts.saved_states import save_judgement
from trainprint.web.site import WARM_UP_SECONDS

NODES, NIGHTS, ROUNDS = 1000, 30, 7
BAD_NODE = "gpu0500"


def real_verdicts(store: Store) -> tuple[Check, Check]:
    """Return a `match` and a `corrupt`."""
    checks = []
    for words in ([], [], ["fault.step=5", "fault.bit=22"]):
        command = [*COMMAND, "run", "orchestrator=none", "baseline.missing=create", "--json", "--store", store.location]
        done = subprocess.run([*command, *words], capture_output=True)
        checks.append(store.check(json.loads(done.stdout)["check"]))
    return checks[1], replace(checks[2], drill=False, suspects=[BAD_NODE])


def write(store: Store, path: str, record: Record) -> None:
    """Write a record without waiting for the disk."""
    Path(store.full_path(path)).write_bytes(parquet.encode(type(record).to_table([record])))


def varied(metric: object) -> object:
    """Equal numbers would compress far better than measured ones."""
    return metric * random.gauss(1, 0.01) if isinstance(metric, float) else metric


def add_night(store: Store, models: tuple[Check, Check], days_ago: int, *, as_fleet: bool) -> list[Check]:
    when = datetime.now(UTC) - timedelta(days=days_ago)
    runs, fleet_id, checks = [store.run(each.run) for each in models], id_floor(when) + new_id()[-8:], []
    for node in (f"gpu{number:04}" for number in range(NODES)):
        for gpu in range(8 if as_fleet else 1):
            is_bad = (node, gpu, days_ago) == (BAD_NODE, 0, 0)
            device = Device(f"cuda:{gpu}", "NVIDIA H100 80GB HBM3", f"GPU-{node}-{gpu:028}", f"0000:{gpu:02x}:00.0")
            run = replace(runs[is_bad], run=id_floor(when) + new_id()[-8:], node=node, device=device)
            metrics = {name: varied(value) for name, value in run.metrics.items()}
            check = replace(models[is_bad], checked=when, node=node, run=run.run, device=device, metrics=metrics)
            if as_fleet:
                checks.append(replace(check, check=fleet_id, expectations=[]))
            else:
                checks.append(check := replace(check, check=id_floor(when) + new_id()[-8:]))
                write(store, f"checks/{check.check}.parquet", check)
            if days_ago == 0:
                write(store, run_path(run.run), run)
    if as_fleet:
        add_fleet(store, checks)
        index_judgement(store, checks)
    else:
        read_index(store, [], [])
    return checks


def save_states(store: Store, checks: list[Check], *, as_fleet: bool) -> None:
    if as_fleet:
        save_judgement(store, {}, checks, [])
        return
    # This is what `save_check` would leave, without its thousand readings of the index.
    for folder, check in [(ALL_NODES, checks[0]), *((folder_of(check.node), check) for check in checks)]:
        write_states(store, folder, [SavedState(check.node, [check], None, [])], state_files(store, folder))


@contextmanager
def server(store: Store, home: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [*COMMAND, "server", "--port", "0", "--json", "--store", store.location]
    variables = {name: value for name, value in os.environ.items() if "AUTH" not in name} | {"PREFECT_HOME": home}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            greeting = json.loads("".join([*iter(process.stdout.readline, "}\n"), "}"]))
            with httpx.Client(base_url=greeting["url"], trust_env=False, timeout=600) as client:
                yield client, psutil.Process(process.pid).children()[0]
        finally:
            process.terminate()


def measure(store: Store, models: tuple[Check, Check], home: str, *, as_fleet: bool) -> None:
    for days_ago in range(NIGHTS - 1, 0, -1):
        checks = add_night(store, models, days_ago, as_fleet=as_fleet)
    save_states(store, checks, as_fleet=as_fleet)
    with server(store, home) as (client, process):

        def visit(address: str) -> tuple[float, float]:
            started, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
            client.get(address).raise_for_status()
            return time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu

        visit(addresses.node(BAD_NODE))
        save_states(store, checks := add_night(store, models, 0, as_fleet=as_fleet), as_fleet=as_fleet)
        # As on any morning, the server has had time to notice the night.
        time.sleep(WARM_UP_SECONDS + 5)
        bad = next(check for check in checks if check.exit_code)
        pages = {
            "the fleet now": addresses.fleet(),
            "a search": addresses.fleet(search="gpu07", verdict="match"),
            "a node": addresses.node(BAD_NODE),
            "the baselines": addresses.baselines(),
            "a corrupt verdict": addresses.verdict(bad),
            "its run": addresses.run(bad.run),
        }
        if as_fleet:
            pages["a fleet check"] = addresses.judgement(bad.check)
        for title, address in pages.items():
            first, *later = (visit(address) for _ in range(ROUNDS + 1))
            seconds, cpu = zip(*later, strict=True)
            print(f"  {title}: {spread(seconds)} s, {spread(cpu)} CPU s; first after a night {first[1]:.2f} CPU s")
        print(f"  the server holds {process.memory_info().rss >> 20} MB")


def main() -> None:
    for as_fleet in (True, False):
        print("fleet checks of 8,000 GPUs:" if as_fleet else "single verdicts:")
        with tempfile.TemporaryDirectory() as folder:
            store = Store(f"{folder}/store")
            measure(store, real_verdicts(store), f"{folder}/prefect", as_fleet=as_fleet)


if __name__ == "__main__":
    main()
