"""`trainprint prune` and `trainprint verify`."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from trainprint.cli.output import Commands, add_command, console, emit
from trainprint.cli.tables import print_line
from trainprint.core.durations import seconds_in
from trainprint.core.text import counted

if TYPE_CHECKING:
    from rich.console import Console


def register(commands: Commands) -> None:
    prune = add_command(commands, "prune", _prune, "Delete old runs, never what a baseline or a corrupt verdict needs.")
    prune.add_argument("--older-than", type=_age, required=True, metavar="AGE", help="such as 12h, 30d or 8w")
    prune.add_argument("--dry-run", action="store_true", help="say what would go, and delete nothing")
    add_command(commands, "verify", _verify, "Check every file of the store. Exit 3 if one is damaged or missing.")


def _age(text: str) -> timedelta:
    # With no unit, 30 would mean seconds to us and days to the user.
    if not text[-1:].isalpha() or (seconds := seconds_in(text, max_days=36_500)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 90m, 12h, 30d or 8w, of up to 100 years")
    return timedelta(seconds=seconds)


def _prune(args: argparse.Namespace) -> int:
    from rich.filesize import decimal

    from trainprint.jobs.prune import prune
    from trainprint.store.store import Store

    store = Store(args.store, updates_indexes=not args.dry_run)
    pruned = prune(store, datetime.now(UTC) - args.older_than, dry_run=args.dry_run)
    size = sum(entry.size for entry in pruned.files)

    def draw(console: "Console") -> None:
        amount = f"{counted(len(pruned.runs), 'run')}: {counted(len(pruned.files), 'file')} in all, {decimal(size)}"
        print_line(console, f"{'Would delete' if args.dry_run else 'Deleted'} {amount}.")
        if pruned.spared_runs:
            print_line(
                console,
                f"Spared for a baseline, a check or a job under way: {counted(len(pruned.spared_runs), 'old run')}.",
            )

    document = {"dry_run": args.dry_run, "runs": pruned.runs, "spared_runs": pruned.spared_runs, "bytes": size}
    emit(args, document | {"files": [entry.path for entry in pruned.files]}, draw)
    return 0


def _verify(args: argparse.Namespace) -> int:
    from trainprint.store.store import Store
    from trainprint.store.verify import verify_store

    checked, problems = verify_store(Store(args.store), _with_progress)

    def draw(console: "Console") -> None:
        for problem in problems:
            print_line(console, problem.message)
        found = counted(len(problems), "problem") if problems else "all sound"
        print_line(console, f"Checked {counted(checked, 'file')}: {found}.")

    emit(args, {"ok": not problems, "files": checked, "problems": [asdict(each) for each in problems]}, draw)
    return 3 if problems else 0


def _with_progress(paths: list[str]) -> Iterable[str]:
    from rich.progress import track

    return track(paths, "Verifying", console=console(stderr=True), transient=True) if sys.stderr.isatty() else paths
