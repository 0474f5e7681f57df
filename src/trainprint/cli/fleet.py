"""`fleet run`, `fleet check` and `fleet clear`."""

import argparse
import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprint.cli.jobs import add_job_arguments, add_overrides, print_settings, read_check_settings, read_jobs
from trainprint.cli.output import Commands, add_command, add_group, emit
from trainprint.cli.server import add_server_argument, webhook_url
from trainprint.cli.tables import cell, print_line, print_table, warn
from trainprint.cli.verdict_view import print_facts, print_headline, print_paragraph
from trainprint.core.errors import EvidenceError, StoreError, UsageError
from trainprint.core.files import atomic_write
from trainprint.core.text import counted, shortened
from trainprint.core.verdict import worst

if TYPE_CHECKING:
    from rich.console import Console

    from trainprint.fleet.options import FleetSettings
    from trainprint.store.records import Check

NODES_HELP = "such as 'gpu[01-64],login1', or a host file"
_FILES = {"junit": "JUnit XML", "prometheus": "Prometheus text", "drain": "the nodes to drain, one a line,"}
_MAX_FINDINGS = 50
_OBJECTS_PER_COLLECTION = 200_000


def register(commands: Commands) -> None:
    group = add_group(commands, "fleet", "Check many nodes, and name those to drain.")
    run = add_command(group, "run", _run, "Run a job on every node that has a worker, and judge them.")
    add_job_arguments(run)
    add_server_argument(run)
    run.add_argument("--nodes", help=f"{NODES_HELP} (default: all that have joined)")
    check = add_command(group, "check", _check, "Judge every recent run in the store. It needs no server.")
    add_overrides(check, "fleet.max_age=12h check.max_slowdown=0.2 alert.webhook=URL")
    check.add_argument("--nodes", help=f"those that must have reported, {NODES_HELP}")
    for parser in (run, check):
        for name, what in _FILES.items():
            parser.add_argument(f"--{name}", metavar="FILE", help=f"write {what} to FILE; '-' is stdout")
    clear = add_command(group, "clear", _clear, "Lift a node's corrupt verdict, once it was repaired or retired.")
    clear.add_argument("nodes", metavar="NODE", help="a name, or a list such as 'gpu[03,07]'")
    clear.add_argument("--reason", required=True, help="what was done; it is kept in the store")


def _prepare(args: argparse.Namespace) -> tuple["FleetSettings", list[str]]:
    """Take the fleet's own settings out of the overrides, and refuse what would fail only after the work."""
    from trainprint.core.validation import validated
    from trainprint.fleet.hostlist import read_nodes
    from trainprint.fleet.options import FleetSettings, split_off

    targets = [target for name in _FILES if (target := getattr(args, name)) is not None]
    if targets.count("-") + args.json > 1:
        raise UsageError("only one of --json, --junit, --prometheus and --drain can have stdout")
    for path in (Path(target) for target in targets if target != "-"):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write '{path}': it is a folder, or its folder is missing or read-only")
    own, args.overrides = split_off(args.overrides, "fleet")
    return validated(FleetSettings, "fleet", own), [] if args.nodes is None else read_nodes(args.nodes)


def _run(args: argparse.Namespace) -> int:
    from trainprint.fleet.options import JOB_DEFAULTS, require_fit_for_a_fleet
    from trainprint.flows.connection import connect
    from trainprint.store.store import Store

    options, nodes = _prepare(args)
    jobs = read_jobs(args, JOB_DEFAULTS)
    require_fit_for_a_fleet(jobs, args.overrides)
    if args.cfg:
        return print_settings(args, jobs)
    store = Store(args.store)
    connect(args.server)
    from trainprint.flows.fleet import run_fleet
    from trainprint.verdicts.policy import Policy

    return _show(args, run_fleet(store, jobs, Policy.of_fleet(jobs[0][1], args.overrides), nodes, options))


def _check(args: argparse.Namespace) -> int:
    from trainprint.fleet.options import JOB_DEFAULTS, duration
    from trainprint.fleet.outputs import overview
    from trainprint.store.store import Store
    from trainprint.tasks.fleet import judge_in_task, report_fleet
    from trainprint.verdicts.policy import Policy

    webhook, args.overrides = webhook_url(args.overrides)
    options, nodes = _prepare(args)
    policy = Policy.of_fleet(read_check_settings(args, JOB_DEFAULTS), args.overrides)
    store = Store(args.store)
    try:
        with _rare_collections():
            checks = report_fleet(store, judge_in_task(store, policy, duration(options.max_age), nodes))
    except EvidenceError as error:
        _alert(webhook, {"verdict": "inconclusive", "exit_code": error.exit_code, "reason": str(error)})
        raise
    try:
        with _rare_collections():
            return _show(args, checks)
    finally:
        # The drain list comes first, since a webhook can be slow. A closed pipe must not cost the alert.
        _alert(webhook, overview(checks))


def _alert(webhook: str | None, facts: dict[str, Any]) -> None:
    if webhook and facts["exit_code"]:
        from trainprint.flows.webhook import send_alert

        send_alert(webhook, facts)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Look for garbage less often. A large check makes millions of objects, and nearly all stay until its end."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _clear(args: argparse.Namespace) -> int:
    from trainprint.fleet.clearing import clear_nodes
    from trainprint.fleet.hostlist import fold
    from trainprint.store.store import Store

    problems: list[StoreError] = []
    clears = clear_nodes(Store(args.store), args.nodes, args.reason, problems)
    warn(problems)
    lifted = counted(sum(len(clear.runs) for clear in clears), "corrupt verdict")
    words = f"Cleared {fold(clear.node for clear in clears)}, lifting {lifted}. Only a new run can pass it."
    emit(args, {"cleared": [clear.to_json() for clear in clears]}, lambda screen: print_line(screen, words))
    return 0


def _show(args: argparse.Namespace, checks: list["Check"]) -> int:
    from trainprint.fleet.outputs import FORMATS, as_json

    targets = {name: target for name in _FILES if (target := getattr(args, name)) is not None}
    problems = []
    for name, target in targets.items():
        try:
            _write(target, FORMATS[name](checks))
        except OSError as error:
            problems.append(StoreError(f"cannot write '{target}': {error.strerror}. It does not hold this verdict."))
    # Whatever reads such a file must not take an old one for today's.
    failure = {"error": str(problems[0]), "exit_code": 3} if problems else {}
    if "-" not in targets.values():
        emit(args, as_json(checks) | failure if args.json else {}, partial(_draw, checks))
    warn(problems)
    return 3 if problems else worst(checks).exit_code


def _write(target: str, text: str) -> None:
    """Write the file whole or not at all, since a metrics collector may read it at any time."""
    if target == "-":
        return print(text, end="")
    path = Path(target).resolve()
    # A pipe or a device cannot be replaced, only written to.
    with nullcontext(path) if path.exists() and not path.is_file() else atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")
    return None


def _short(text: str) -> str | None:
    return shortened(text, 40) or None


def _draw(checks: Sequence["Check"], screen: "Console") -> None:
    from trainprint.fleet.outputs import group_alike, summary

    found = group_alike(checks)
    shown = found[:_MAX_FINDINGS]
    rows = [
        (_short(each.subject), _short(each.example.name), each.example.headline, each.example.next) for each in shown
    ]
    print_table(screen, ["nodes", "workload", "verdict", "next"], rows)
    if len(found) > len(shown):
        print_line(screen, f"... and {len(found) - len(shown):,} more rows, which --json has.")
    for each in shown:
        if each.example.verdict != "match" or each.example.notes:
            screen.print()
            print_paragraph(screen, f"{cell(each.subject)}: {each.words}")
    screen.print()
    print_headline(screen, worst(checks).verdict, worst(checks).exit_code, summary(checks))
    print_facts(screen, {"report": checks[0].report})
