"""`fleet clear`: lifts the faults of nodes that were repaired or retired."""

from datetime import UTC, datetime

from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.core.node_names import user_name
from trainprint.fleet.hostlist import expand
from trainprint.fleet.inventory import forget_inventory
from trainprint.store.fleets import Clear, add_clear
from trainprint.store.records import new_id
from trainprint.store.run_lists import read_judged, write_set_aside
from trainprint.store.store import Store
from trainprint.verdicts.saved_states import save_judgement, saved_states
from trainprint.verdicts.state import NodeState, node_states

_MAX_REASON_LENGTH = 4000


def clear_nodes(store: Store, node_list: str, reason: str, problems: list[StoreError]) -> list[Clear]:
    """Lift the nodes' faults, and set their runs so far aside. Nothing is written if one of them is unknown."""
    if not reason.strip() or len(reason) > _MAX_REASON_LENGTH:
        raise UsageError(f"--reason must say what was done, in at most {_MAX_REASON_LENGTH:,} characters")
    states, last_runs = node_states(store, problems), read_judged(store, problems).last_runs
    # The first release let a node have a name that reads as a list.
    nodes = [node_list] if node_list in states or node_list in last_runs else expand(node_list)
    saved = saved_states(store, nodes)
    if unknown := [node for node in nodes if node not in states and node not in last_runs and node not in saved]:
        raise UsageError(f"the node '{unknown[0]}' has no verdict to clear.{did_you_mean(unknown[0], states)}")
    # A node's newest run may have been pruned, and would still make it a silent one.
    newest = [run for node in nodes for run in (last_runs.get(node), states.get(node, NodeState()).last_run) if run]
    earlier = write_set_aside(store, {*store.run_index("nodes").possibly_on(nodes), *newest})
    clears = [
        Clear(
            new_id(),
            datetime.now(UTC),
            node,
            reason,
            user_name(),
            sorted({run_id for known in (states, saved) for run_id in known.get(node, NodeState()).open_faults}),
            earlier,
        )
        for node in nodes
    ]
    for clear in clears:
        add_clear(store, clear)
        forget_inventory(store, clear.node)
    save_judgement(store, states, [], clears)
    return clears
