"""`trainprint diff`."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from trainprint.cli.check import RUN_OR_ARCHIVE_HELP
from trainprint.cli.jobs import add_overrides
from trainprint.cli.output import Commands, add_command, console, emit
from trainprint.cli.verdict_view import draw_diff, draw_log_end
from trainprint.core.errors import UsageError

if TYPE_CHECKING:
    from trainprint.core.diff_result import Diff
    from trainprint.store.records import Run


def register(commands: Commands) -> None:
    parser = add_command(commands, "diff", _diff, "Say whether two trainings differ by rounding, or by a bug.")
    parser.add_argument("run", metavar="RUN", help=RUN_OR_ARCHIVE_HELP)
    add_overrides(parser, "precision=bf16, to record the other side now; or a second RUN in their place")
    parser.set_defaults(script=[])
    parser.epilog = "End with '-- python train.py ...' to record that script as the other side."


def _diff(args: argparse.Namespace) -> int:
    from trainprint.calls import diff

    others = [word for word in args.overrides if "=" not in word or word.endswith(("@latest", "@baseline", ".zip"))]
    if others and (len(args.overrides) > 1 or args.script):
        raise UsageError(f"'{others[0]}' is not KEY=VALUE. Give a second run alone, or else settings and a command.")
    if not (args.overrides or args.script):
        raise UsageError("diff needs another side: a second RUN, settings such as precision=bf16, or '-- COMMAND'")
    result = diff(args.run, others[0], store=args.store) if others else _diff_with_new_run(args)
    emit(args, result.to_json() | {"exit_code": result.exit_code}, partial(draw_diff, result))
    return result.exit_code


def _diff_with_new_run(args: argparse.Namespace) -> "Diff":
    from trainprint.diffing.other_side import inherited_overrides, record_side
    from trainprint.diffing.side import Side
    from trainprint.flows.configure import configure, key_of_override
    from trainprint.store.references import opened_run
    from trainprint.store.store import Store
    from trainprint.tasks.diffing import diff_and_report

    store = Store(args.store)
    with opened_run(store, args.run) as (holder, run):
        _require_a_command(args, run)
        given = {key_of_override(word): word.partition("=")[2] for word in args.overrides}
        overrides = [*inherited_overrides(run, given, is_script=bool(args.script)), *args.overrides]
        other = record_side(store, configure(overrides, script=args.script, config_dir=args.config_dir))
        draw_log_end(store, other.run, console(stderr=True))
        return diff_and_report(store, Side(holder, run), other)


def _require_a_command(args: argparse.Namespace, run: "Run") -> None:
    if run.workload.is_script and not args.script and not any(word.startswith("workload=") for word in args.overrides):
        raise UsageError(f"run {run.run} is of a script. Give the other side's command after '--'.")
