"""`report`: one HTML page for a run, a comparison, a fleet or a node's history."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainprint.cli.check import RUN_HELP
from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.tables import print_line, warn
from trainprint.core.errors import StoreError, UsageError

if TYPE_CHECKING:
    from trainprint.store.store import Store


def register(commands: Commands) -> None:
    parser = add_command(commands, "report", _report, "Write an HTML page on a run, two runs, a fleet or a node.")
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "runs", nargs="*", default=[], metavar="RUN", help=f"{RUN_HELP}; two to compare (default: latest)"
    )
    subject.add_argument(
        "--fleet", nargs="?", const="latest", metavar="ID", help="a fleet's judgement (default: latest)"
    )
    subject.add_argument("--node", metavar="NAME", help="a node's present state, and its history")
    parser.add_argument(
        "--output", "-o", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html"
    )


def _report(args: argparse.Namespace) -> int:
    from trainprint.report.node_page import node_page
    from trainprint.store.store import Store

    store = Store(args.store)
    problems: list[StoreError] = []
    if args.fleet:
        page = _fleet_page(store, args.fleet)
    elif args.node:
        page = node_page(store, args.node, problems)
    else:
        page = _runs_page(store, args.runs or ["latest"], problems)
    warn(problems)
    path = args.output.absolute()
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    emit(args, {"report": str(path)}, partial(print_line, text=f"Wrote {path}"))
    return 0


def _runs_page(store: "Store", references: list[str], problems: list[StoreError]) -> str:
    from trainprint.comparison.runs import compare_stored
    from trainprint.report import pages
    from trainprint.report.history import verdicts_on_run
    from trainprint.store.references import find_run

    if len(references) > 2:
        raise UsageError("a report is on one run, or on two")
    first, *others = (find_run(store, reference) for reference in references)
    if others:
        return pages.comparison_page(store, first, others[0], compare_stored(store, first, others[0]))
    return pages.run_page(store, first, verdicts_on_run(store, first, problems))


def _fleet_page(store: "Store", reference: str) -> str:
    from trainprint.report.pages import fleet_page
    from trainprint.store.fleets import fleet_ids, read_fleet

    found = [each for each in fleet_ids(store) if reference == "latest" or each.startswith(reference)]
    if not found:
        raise UsageError(f"the store '{store.location}' has no such judgement. 'trainprint fleet check' makes one.")
    return fleet_page(read_fleet(store, found[-1]))
