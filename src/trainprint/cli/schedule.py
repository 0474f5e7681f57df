"""`schedule apply`, `serve`, `list` and `remove`."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from trainprint.cli.fleet import NODES_HELP
from trainprint.cli.jobs import add_overrides
from trainprint.cli.output import Commands, add_command, add_group, emit
from trainprint.cli.server import add_listening_arguments, add_server_argument, read_webhook, serve
from trainprint.cli.tables import print_line, print_table
from trainprint.core.errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console


class _Plan(NamedTuple):
    name: str
    node: str | None
    """None for a fleet."""
    apply: Callable[[bool], str]
    """It takes whether to turn the schedule on again if it is off."""


def register(commands: Commands) -> None:
    group = add_group(commands, "schedule", "Run on a timetable, on one machine or a fleet.")
    apply = add_command(group, "apply", _apply, "Put a schedule on the server, or bring it up to date.")
    served = add_command(group, "serve", _serve, "Serve a schedule, with its own server and UI, until stopped.")
    for parser in (apply, served):
        parser.add_argument("name", metavar="NAME", help="a file of conf/schedule/: nightly, hourly, fleet-nightly")
        add_overrides(parser, "schedule.cron='0 3 * * *' schedule.timezone=Europe/Paris workload=gpt2-small")
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep: one job for each of KEY=A,B")
        parser.add_argument("--nodes", help=f"makes it a fleet's schedule: {NODES_HELP}")
        parser.set_defaults(script=[])
        parser.epilog = "End with '-- python train.py ...' to make your own script the workload."
    add_listening_arguments(served)
    listing = add_command(group, "list", _list, "The schedules on the server.")
    remove = add_command(group, "remove", _remove, "Take a schedule off the server.")
    remove.add_argument("name", metavar="NAME")
    for parser in (apply, listing, remove):
        add_server_argument(parser)


def _plan(args: argparse.Namespace) -> _Plan:
    """Validate the schedule without importing Prefect, which must wait until the server is known."""
    from trainprint.core.validation import validated
    from trainprint.fleet.hostlist import fold, host_file, read_nodes, require_worker_name
    from trainprint.fleet.options import FleetSettings, require_fit_for_a_fleet, split_off
    from trainprint.flows.configure import configure_sweep
    from trainprint.flows.forms import JobForm
    from trainprint.flows.schedule_files import read_schedule
    from trainprint.store.store import Store

    changes, overrides = split_off(args.overrides, "schedule")
    schedule = read_schedule(args.name, changes | ({"fleet": True} if args.nodes else {}), args.config_dir)
    if any(word.startswith("alert.") for word in schedule.overrides):
        raise UsageError("a webhook's URL is a secret: give alert.webhook on the command line, or TRAINPRINT_WEBHOOK")
    set_webhook, overrides = read_webhook([*schedule.overrides, *overrides])
    own, overrides = split_off(overrides, "fleet")
    if own and not schedule.fleet:
        raise UsageError(f"fleet.{min(own)} is for a fleet's schedule. Add schedule.fleet=true, or --nodes.")
    fleet = validated(FleetSettings, "fleet", own)
    jobs = configure_sweep(overrides, script=args.script, config_dir=args.config_dir, sweep=args.multirun)
    if schedule.fleet:
        require_fit_for_a_fleet(jobs, overrides)
    node = "" if schedule.fleet else require_worker_name(jobs[0][1].node)
    nodes = None if args.nodes is None else fold(read_nodes(args.nodes))
    if args.nodes and (path := host_file(args.nodes)):
        # Read anew each night.
        nodes = f"@{path.absolute()}"
    overrides = [word for word in overrides if not word.startswith("node=")]
    job = JobForm.filled(overrides, args.script, Store(args.store).location, args.config_dir, sweep=args.multirun)

    def apply(turn_on: bool) -> str:
        from trainprint.flows import schedules

        outcome = schedules.apply(schedule, job, fleet, nodes, node, turn_on=turn_on)
        set_webhook()
        return outcome

    return _Plan(schedule.name, node or None, apply)


def _apply(args: argparse.Namespace) -> int:
    from trainprint.flows.connection import connect

    plan = _plan(args)
    connect(args.server)
    from trainprint.flows import pools

    outcome = plan.apply(True)
    words = f"The schedule '{plan.name}' is {outcome}."
    with pools.client() as api:
        if plan.node and not pools.workers(api).get(plan.node):
            words += f" Nothing runs it until 'trainprint worker node={plan.node}' does."
    emit(args, {"name": plan.name, "outcome": outcome}, lambda screen: print_line(screen, words))
    return 0


def _serve(args: argparse.Namespace) -> int:
    from trainprint.core.progress import announce

    plan = _plan(args)
    return serve(args, plan.node, lambda: announce(f"the schedule '{plan.name}' is {plan.apply(False)}"))


def _list(args: argparse.Namespace) -> int:
    from trainprint.flows.connection import connect

    connect(args.server)
    from trainprint.flows import schedules

    found = schedules.listing()

    def draw(screen: "Console") -> None:
        if not found:
            return print_line(screen, "No schedule is on the server.")
        rows = [
            (each["name"], each["when"], each["on"], "paused" if each["paused"] else each["next"]) for each in found
        ]
        return print_table(screen, ["name", "when", "on", "next"], rows)

    emit(args, found, draw)
    return 0


def _remove(args: argparse.Namespace) -> int:
    from trainprint.flows.connection import connect

    connect(args.server)
    from trainprint.flows import schedules

    schedules.remove(args.name)
    words = f"The schedule '{args.name}' is removed."
    emit(args, {"name": args.name, "outcome": "removed"}, lambda screen: print_line(screen, words))
    return 0
