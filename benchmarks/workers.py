"""The CPU that 1,000 idle workers cost their server, how soon one of them gets a job, and what a job costs it.

The server is the real one. The workers are simulated in one process, on loopback: each has Prefect's own connections
for heartbeats and events, and sends a worker's poll on a socket of its own. PostgreSQL is used too if it is installed.
`WORKERS`, `SECONDS_IDLE`, `DATABASES` and `REAL_JOBS=0` shorten it.
"""

import asyncio
import json
import logging
import os
import random
import resource
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.commands import COMMAND

WORKERS = int(os.environ.get("WORKERS", 1000))
SECONDS = float(os.environ.get("SECONDS_IDLE", 60))
AUTH = "bench:password"
POLL_SECONDS, HEARTBEAT_SECONDS, AT_ONCE = 3, 30, 4


@contextmanager
def postgres(programs: Path) -> Iterator[tuple[str, psutil.Process]]:
    """Yield the URL of a new database, and its server's process."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        port, user = free.getsockname()[1], "postgres" if os.geteuid() == 0 else None
        free.close()
        if user:
            shutil.chown(folder, user)

        def run(program: str, *words: str) -> None:
            command = [programs / program, "-D", folder, *words]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=bench")
        run("pg_ctl", "-w", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")
        try:
            server = psutil.Process(int(Path(folder, "postmaster.pid").read_text().split()[0]))
            yield f"postgresql://bench@127.0.0.1:{port}/postgres", server
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@contextmanager
def server(folder: str, database: str | None) -> Iterator[tuple[str, psutil.Process]]:
    command = [*COMMAND, "server", "--port", "0", "--json", *(["--database", database] if database else [])]
    variables = os.environ | {"PREFECT_HOME": folder}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield (
                json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")["api_url"],
                psutil.Process(process.pid),
            )
        finally:
            process.terminate()


def cpu_seconds(parent: psutil.Process | None) -> float:
    family = [parent, *parent.children(recursive=True)] if parent else []
    return float(sum(sum(each.cpu_times()[:4]) for each in family if each.is_running()))


class Fleet:
    def __init__(self, api_url: str) -> None:
        self.api_url = api_url
        self.polls: list[float] = []
        """The seconds that each took."""
        self.given_a_job: set[str] = set()
        self.connections = AsyncExitStack()

    async def join(self, client: Any, tasks: Any, node: str) -> None:
        from prefect.events.clients import PrefectEventsClient
        from prefect.workers._worker_channel import WorkPoolWorkerChannel

        from trainprint.flows import pools

        channel = WorkPoolWorkerChannel(
            client=client,
            api_url=self.api_url,
            work_pool_name=pools.NODE_POOL,
            worker_name=node,
            worker_type="process",
            work_queue_names=[pools.queue_of(node)],
            create_pool_if_not_found=False,
            heartbeat_interval_seconds=HEARTBEAT_SECONDS,
            default_base_job_template={},
            worker_metadata=lambda: asyncio.sleep(0),
            work_pool_is_available=lambda: True,
            logger=logging.getLogger(node),
        )
        await channel.sync(tasks)
        while not channel.state.healthy:
            await asyncio.sleep(0.1)
        await self.connections.enter_async_context(PrefectEventsClient(self.api_url))

    async def poll(self, client: Any, node: str) -> None:
        from prefect.states import Completed

        from trainprint.flows import pools

        address, connection = urlsplit(self.api_url), None
        # Prefect's client sends these too, and the server must parse them.
        head = (
            f"POST /api/work_pools/{pools.NODE_POOL}/get_scheduled_flow_runs HTTP/1.1\r\nHost: {address.netloc}\r\n"
            f"Authorization: Basic {b64encode(AUTH.encode()).decode()}\r\nContent-Type: application/json\r\n"
            "Accept: */*\r\nAccept-Encoding: identity\r\nConnection: keep-alive\r\nX-PREFECT-API-VERSION: 0.8.4\r\n"
            f"User-Agent: prefect/3 (API 0.8.4)\r\nX-Prefect-Worker-Name: {node}\r\n"
        )
        while True:
            until, started = datetime.now(UTC) + timedelta(seconds=1), time.monotonic()
            body = json.dumps({"work_queue_names": [pools.queue_of(node)], "scheduled_before": until.isoformat()})
            try:
                reader, writer = connection = connection or await asyncio.open_connection(
                    address.hostname, address.port
                )
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
                answer = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                jobs = json.loads(await reader.readexactly(int(answer.split("content-length:")[1].split()[0])))
            except (OSError, EOFError):
                connection = None
                await asyncio.sleep(0.1)
                continue
            assert answer.startswith("http/1.1 200"), (answer, jobs)
            self.polls.append(time.monotonic() - started)
            for job in jobs:
                await client.set_flow_run_state(job["flow_run"]["id"], Completed())
                self.given_a_job.add(node)
            await asyncio.sleep(POLL_SECONDS * random.uniform(0.7, 1.3))


def cost_of_a_job(api_url: str, trainprint: psutil.Process) -> float:
    """Return the server's CPU seconds for each job that `fleet run` adds, beyond what the server uses at rest."""

    def cost(action: Callable[[], object]) -> tuple[float, float]:
        before, started = cpu_seconds(trainprint), time.monotonic()
        action()
        return cpu_seconds(trainprint) - before, time.monotonic() - started

    def run_jobs(seeds: str) -> float:
        words = [
            "fleet",
            "run",
            "--server",
            api_url,
            "--nodes",
            "real",
            "-m",
            "workload=lstm",
            f"seed={seeds}",
            "--json",
        ]
        used, seconds = cost(
            lambda: answers.append(subprocess.run([*COMMAND, *words], cwd=folder, capture_output=True))
        )
        assert all(row["run"] for row in json.loads(answers[-1].stdout).get("nodes", [{"run": None}])), answers[-1]
        return used - seconds * at_rest / 10

    answers: list[subprocess.CompletedProcess[bytes]] = []
    command = [*COMMAND, "worker", "node=real", "--server", api_url]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as worker,
    ):
        try:
            assert worker.stdout is not None and worker.stdout.readline()
            at_rest = cost(lambda: time.sleep(10))[0]
            # The first one warms the server up.
            _, one, three = map(run_jobs, ("1", "2", "3,4,5"))
        finally:
            worker.terminate()
    return (three - one) / 2


async def add_queues(database_url: str, names: list[str], pool: str) -> None:
    """Add the queues of workers that have joined before. Through the API, that would take most of the time."""
    insert = text(
        "INSERT INTO work_queue (name, priority, status, work_pool_id) "
        "SELECT :name, :priority, 'READY', id FROM work_pool WHERE name = :pool"
    )
    rows = [{"name": name, "priority": place + 2, "pool": pool} for place, name in enumerate(names)]
    async with (engine := create_async_engine(database_url)).begin() as connection:
        await connection.execute(insert, rows)
    await engine.dispose()


async def measure(api_url: str, database_url: str, trainprint: psutil.Process, database: psutil.Process | None) -> None:
    import anyio
    from prefect.client.orchestration import get_client

    from trainprint.flows import pools
    from trainprint.flows.node import record_on_node

    async def idle(title: str, seconds: float) -> None:
        before, started, fleet.polls = [cpu_seconds(trainprint), cpu_seconds(database)], time.monotonic(), []
        await asyncio.sleep(seconds)
        seconds = time.monotonic() - started
        own, other = (cpu_seconds(trainprint) - before[0]) / seconds, (cpu_seconds(database) - before[1]) / seconds
        memory = sum(each.memory_info().rss for each in (trainprint, *trainprint.children())) / 1e6
        print(f"  {title}: {own:.2f} cores{f', and {other:.2f} in PostgreSQL' if database else ''}; {memory:.0f} MB")

    async def hand_a_job(node: str) -> float:
        await client.create_flow_run_from_deployment(deployment, work_queue_name=pools.queue_of(node))
        started = time.monotonic()
        while node not in fleet.given_a_job:
            await asyncio.sleep(0.1)
        return time.monotonic() - started

    fleet, nodes = Fleet(api_url), [f"gpu{number}" for number in range(WORKERS)]
    with pools.client() as api:
        deployment = pools.deploy(api, record_on_node, "record", pools.NODE_POOL, enforce_parameter_schema=False)
        await idle("no worker", SECONDS / 6)
        if os.environ.get("REAL_JOBS") != "0":
            cost = await asyncio.to_thread(cost_of_a_job, api_url, trainprint)
            print(f"  a real job costs the server {cost:.1f} s of CPU")
        async with get_client() as client, fleet.connections, anyio.create_task_group() as tasks:
            started = time.monotonic()
            await add_queues(database_url, [pools.queue_of(node) for node in nodes], pools.NODE_POOL)
            for start in range(0, WORKERS, AT_ONCE):
                await asyncio.gather(*(fleet.join(client, tasks, node) for node in nodes[start : start + AT_ONCE]))
            print(f"  they connected in {time.monotonic() - started:.0f} s, {AT_ONCE} at a time")
            for node in nodes:
                tasks.start_soon(fleet.poll, client, node)
                await asyncio.sleep(POLL_SECONDS / WORKERS)
            await asyncio.sleep(SECONDS / 3)
            await idle(f"{WORKERS:,} idle workers", SECONDS)
            rate, wait = len(fleet.polls) / SECONDS, statistics.median(fleet.polls)
            online = sum((await asyncio.to_thread(pools.workers, api)).values())
            print(f"  {rate:.0f} polls a second, answered in a median of {wait * 1000:.1f} ms; {online:,} online")
            delays = await asyncio.gather(*(hand_a_job(node) for node in random.sample(nodes, 5)))
            print(f"  five of them took a new job within {max(delays):.1f} s")
            tasks.cancel_scope.cancel()


def main() -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"PREFECT_HOME": home, "PREFECT_API_AUTH_STRING": AUTH, "NO_PROXY": "127.0.0.1"}
        from trainprint.flows.server import prepare_prefect

        prepare_prefect()
        from prefect.settings import PREFECT_API_URL, temporary_settings

        for name in os.environ.get("DATABASES", "SQLite PostgreSQL").split():
            if name == "PostgreSQL" and not programs:
                print("PostgreSQL is not installed")
                continue
            print(name, flush=True)
            with (
                postgres(programs) if programs and name == "PostgreSQL" else nullcontext((None, None)) as (
                    url,
                    database,
                ),
                tempfile.TemporaryDirectory() as folder,
                server(folder, url) as (api_url, process),
                temporary_settings({PREFECT_API_URL: api_url}),
            ):
                direct = url.replace(":", "+asyncpg:", 1) if url else f"sqlite+aiosqlite:///{folder}/prefect.db"
                asyncio.run(measure(api_url, direct, process, database))


if __name__ == "__main__":
    main()
