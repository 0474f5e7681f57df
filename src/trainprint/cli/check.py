"""`check` and `compare`: questions about stored runs."""

import argparse
from functools import partial

from trainprint.cli.jobs import add_overrides, read_check_settings
from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.verdict_view import draw_check, draw_comparison

RUN_HELP = "an id, a prefix of one, 'latest', 'NAME@latest' or 'NAME@baseline'"
RUN_OR_ARCHIVE_HELP = f"{RUN_HELP}, or an archive that holds one run"


def register(commands: Commands) -> None:
    check = add_command(commands, "check", _check, "Give the verdict on a stored run, without training again.")
    check.add_argument("run", metavar="RUN", help=RUN_HELP)
    add_overrides(check, "baseline.missing=fail check.allow_drift=true")
    compare = add_command(
        commands, "compare", _compare, "Say whether two stored runs are equal, and where they first differ."
    )
    compare.add_argument("first", metavar="A", help=RUN_OR_ARCHIVE_HELP)
    compare.add_argument("second", metavar="B", help=RUN_OR_ARCHIVE_HELP)


def _check(args: argparse.Namespace) -> int:
    from trainprint.flows.chains import check_chain
    from trainprint.store.references import find_run
    from trainprint.store.store import Store
    from trainprint.verdicts.policy import Policy

    policy, store = Policy.of(read_check_settings(args)), Store(args.store)
    check = check_chain(store, find_run(store, args.run), policy)
    emit(args, check.to_json(), partial(draw_check, check))
    return check.exit_code


def _compare(args: argparse.Namespace) -> int:
    from trainprint.comparison.runs import compare

    comparison = compare(args.first, args.second, store=args.store)
    emit(args, comparison.to_json(), partial(draw_comparison, comparison))
    return 0 if comparison.equal else 1
