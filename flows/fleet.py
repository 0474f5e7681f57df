"""`fleet run`: every node records, the suspects record again, and the fleet is judged."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prefect import State, flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.states import Completed, Failed

from trainprint.core.errors import TrainprintError
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.fleet.hostlist import fold
from trainprint.fleet.judgement import Absence, Round
from trainprint.fleet.options import FleetSettings, duration
from trainprint.fleet.outputs import overview
from trainprint.flows import pools
from trainprint.flows.dispatch import Order, dispatch
from trainprint.flows.node import RUNS_LABEL, record_on_node
from trainprint.store.records import Check, Run
from trainprint.store.store import Store, run_path
from trainprint.tasks.fleet import find_suspects, judge_and_report
from trainprint.verdicts.case import Policy

Jobs = Sequence[tuple[list[str], Settings]]


def run_fleet(store: Store, jobs: Jobs, nodes: Sequence[str], options: FleetSettings) -> list[Check]:
    """As a flow run of this process."""
    outcome: list[Any] = []

    @flow(name="trainprint-fleet-run", persist_result=False)
    def fleet_run(workloads: list[str], nodes: str) -> State[Any]:
        try:
            outcome.append(chain())
        except TrainprintError as error:
            outcome.append(error)
            return Failed(message=str(error))
        return state_of(outcome[0])

    def chain() -> list[Check]:
        return fleet_chain(store, jobs, nodes, options)

    named = fleet_run.with_options(flow_run_name=lambda: fleet_run_name(jobs, nodes))
    state = named([_title(swept, job) for swept, job in jobs], fold(nodes)[:10_000] or "all", return_state=True)
    if not outcome:
        state.result()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]  # type: ignore[no-any-return]


def fleet_chain(store: Store, jobs: Jobs, nodes: Sequence[str], options: FleetSettings) -> list[Check]:
    store.files.require_writable()
    store.files.create("fleets/.keep", b"")
    first = jobs[0][1]
    policy, max_age = Policy(first.baseline, first.check, first.expectations), duration(options.max_age)
    with pools.client() as api:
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
        announce(f"running {len(jobs)} job{'s' * (len(jobs) > 1)} on {len(live):,} of {len(nodes):,} nodes")
        orders = [_order(store, job, node, _title(swept, job)) for swept, job in jobs for node in live]
        made = _collect(api, store, orders, options, absences)
        suspects = find_suspects(store, policy, max_age, nodes, Round(set(made), absences))
        again = [_rerun(made[run_id], store.run(run_id)) for run_id in suspects]
        if again:
            announce(f"running the suspects again: {fold(order.node for order in again)[:400]}")
            # A suspect whose rerun fails keeps the verdict that it has without one.
            made |= _collect(api, store, again, options, [])
    return judge_and_report(store, policy, max_age, nodes, Round(set(made), absences))


def state_of(checks: Sequence[Check]) -> State[Any]:
    told = overview(checks)
    message = f"{told['verdict']}: {told['reason']}"
    return Failed(message=message) if told["exit_code"] else Completed(message=message)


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
    """From the order: whoever can write to the store must not choose what the nodes execute."""
    settings = order.parameters["settings"] | {"device": (run.settings or {}).get("device", "auto")}
    parameters = order.parameters | {"settings": settings, "rerun_of": run.run}
    return replace(order, title=f"rerun of {order.title}", parameters=parameters)


def _collect(
    api: SyncPrefectClient, store: Store, orders: list[Order], options: FleetSettings, absences: list[Absence]
) -> dict[str, Order]:
    """The runs that were stored, by id. Why others were not goes to `absences`."""
    deployment = pools.deploy(api, record_on_node, "record", pools.NODE_POOL, enforce_parameter_schema=False)
    made: dict[str, Order] = {}
    for reply in dispatch(api, deployment, orders, duration(options.deadline), lambda: pools.workers(api)):
        reported = str(reply.labels.get(RUNS_LABEL, "")).split()
        stored = [run_id for run_id in reported if store.files.exists(run_path(run_id))]
        made |= dict.fromkeys(stored, reply.order)
        if reply.problem or not stored or stored != reported:
            elsewhere = f"Its run is not in the store '{store.location}', which must be the same one on every node."
            absences.append(Absence(reply.order.node, reply.order.name, reply.problem or elsewhere))
    return made
