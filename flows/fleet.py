"""`fleet run`: every node records, the suspects record again, and the fleet is judged."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import State
from prefect.client.orchestration import SyncPrefectClient

from trainprint.core.errors import StoreError
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.core.text import counted
from trainprint.fleet.hostlist import fold
from trainprint.fleet.judgement import Absence, Round
from trainprint.fleet.options import FleetSettings, duration
from trainprint.fleet.outputs import overview
from trainprint.flows import pools
from trainprint.flows.dispatch import Order, Reply, dispatch
from trainprint.flows.driver import Jobs
from trainprint.flows.in_process import run_as_flow
from trainprint.flows.node import RUNS_LABEL, record_on_node
from trainprint.flows.outcomes import state_of_verdict
from trainprint.store.holds import Hold
from trainprint.store.records import ID_PATTERN, Check, Run
from trainprint.store.store import Store, run_path
from trainprint.tasks.fleet import judge_in_task, report_fleet
from trainprint.verdicts.policy import Policy

_MAX_RERUNS = 2


def run_fleet(store: Store, jobs: Jobs, policy: Policy, nodes: Sequence[str], options: FleetSettings) -> list[Check]:
    """Run the fleet from a flow run of this process."""
    shown = {"workloads": [_title(swept, job) for swept, job in jobs], "nodes": fold(nodes)[:10_000] or "all"}
    chain = partial(fleet_chain, store, jobs, policy, nodes, options)
    return run_as_flow("trainprint-fleet-run", fleet_run_name(jobs, nodes), shown, chain, state_of)


def fleet_chain(store: Store, jobs: Jobs, policy: Policy, nodes: Sequence[str], options: FleetSettings) -> list[Check]:
    store.files.require_writable()
    store.files.create("fleets/.keep", b"")
    with pools.client() as api, Hold(store.files) as hold:
        alive = pools.workers(api)
        nodes = list(nodes) or sorted(alive)
        absences = [
            Absence(node, "", "Its worker is offline." if node in alive else "No worker has joined under this name.")
            for node in nodes
            if not alive.get(node)
        ]
        if not nodes:
            absences.append(Absence("", "", "No worker has joined. Start 'trainprint worker' on each node."))
        live = [node for node in nodes if alive.get(node)]
        announce(f"running {counted(len(jobs), 'job')} on {len(live):,} of {len(nodes):,} nodes")
        orders = [_order(store, job, node, _title(swept, job)) for swept, job in jobs for node in live]
        made = _collect(api, store, hold, orders, options, absences)
        reruns_left = dict.fromkeys(made, _MAX_RERUNS)
        while True:
            rerunnable = {run_id for run_id, left in reruns_left.items() if left}
            judged = judge_in_task(
                store, policy, duration(options.max_age), nodes, Round(set(made), absences, rerunnable)
            )
            if not judged.to_rerun:
                return report_fleet(store, judged)
            again = [_rerun(made[run_id], store.run(run_id)) for run_id in judged.to_rerun]
            announce(f"running the suspects again: {fold(order.node for order in again)[:400]}")
            reruns = _collect(api, store, hold, again, options, [])
            made |= reruns
            answered = {order.parameters["rerun_of"] for order in reruns.values()}
            # A suspect whose rerun fails keeps the verdict that it has without one.
            reruns_left |= {run_id: reruns_left[run_id] - 1 if run_id in answered else 0 for run_id in judged.to_rerun}


def state_of(checks: Sequence[Check]) -> State[Any]:
    told = overview(checks)
    message = f"{told['verdict']}: {told['reason']}"
    return state_of_verdict(told["verdict"], told["exit_code"], message, is_drill=told["drill"])


def fleet_run_name(jobs: Jobs, nodes: Sequence[str]) -> str:
    names = ", ".join(dict.fromkeys(job.name for _, job in jobs))
    return f"{names[:80]} on {fold(nodes)[:80] or 'the fleet'}"


def _title(swept: list[str], job: Settings) -> str:
    return " ".join([job.name[:80], *(word for word in swept if not word.startswith("workload="))])[:160]


def _order(store: Store, job: Settings, node: str, title: str) -> Order:
    parameters = {
        "settings": job.model_dump(mode="json") | {"node": node},
        "store": store.location,
        "folder": os.getcwd(),
    }
    return Order(node, job.name, f"{title} on {node}", pools.queue_of(node), parameters)


def _rerun(order: Order, run: Run) -> Order:
    """Copy the first order, since whoever can write to the store must not choose what the nodes execute."""
    settings = order.parameters["settings"] | {"device": (run.settings or {}).get("device", "auto")}
    parameters = order.parameters | {"settings": settings, "rerun_of": run.run}
    return replace(order, title=f"rerun of {order.title}", parameters=parameters)


def _collect(
    api: SyncPrefectClient,
    store: Store,
    hold: Hold,
    orders: list[Order],
    options: FleetSettings,
    absences: list[Absence],
) -> dict[str, Order]:
    """Return the order behind each run that was stored. An order that gave no run adds to `absences`."""
    deployment = pools.deploy(api, record_on_node, "record", pools.NODE_POOL, enforce_parameter_schema=False)
    made: dict[str, Order] = {}

    def hold_runs(replies: Sequence[Reply]) -> None:
        # A store that takes no claims must not cost the verdict on the runs that it has.
        with suppress(StoreError):
            hold.add({run_id for reply in replies for run_id in _runs_in(reply) if re.fullmatch(ID_PATTERN, run_id)})

    for reply in dispatch(api, deployment, orders, duration(options.deadline), lambda: pools.workers(api), hold_runs):
        reported = _runs_in(reply)
        stored = [run_id for run_id in reported if store.files.exists(run_path(run_id))]
        made |= dict.fromkeys(stored, reply.order)
        if reply.problem or not stored or stored != reported:
            elsewhere = f"Its run is not in the store '{store.location}', which must be the same one on every node."
            absences.append(Absence(reply.order.node, reply.order.name, reply.problem or elsewhere))
    return made


def _runs_in(reply: Reply) -> list[str]:
    return str(reply.labels.get(RUNS_LABEL, "")).split()
