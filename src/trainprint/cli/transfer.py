"""`trainprint export` and `trainprint import`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.tables import print_line
from trainprint.core.errors import UsageError
from trainprint.core.text import counted

if TYPE_CHECKING:
    from rich.console import Console


def register(commands: Commands) -> None:
    export = add_command(commands, "export", _export, "Write runs and baselines, with all they need, to one file.")
    export.add_argument("runs", metavar="RUN", nargs="*", help="the runs to export (default: the baselines)")
    export.add_argument("--baselines", action="store_true", help="the baselines too, beside the named runs")
    export.add_argument("--all", action="store_true", help="every run and baseline")
    export.add_argument(
        "--output", "-o", type=Path, metavar="PATH", help="the archive; SuperBench's folder (default: .)"
    )
    export.add_argument(
        "--format",
        choices=["archive", "superbench"],
        default="archive",
        help="archive, for 'import' (the default); or SuperBench's result files, by default of each node's newest runs",
    )

    take = add_command(commands, "import", _import, "Add an exported archive to the store.")
    take.add_argument("file", type=Path, metavar="FILE")
    take.add_argument(
        "--on-conflict",
        choices=["fail", "keep", "replace"],
        default="fail",
        help="where the store has a baseline with other bits (default: fail, and write nothing)",
    )


def _export(args: argparse.Namespace) -> int:
    from trainprint.store.archive import export_archive
    from trainprint.store.baselines import Baselines, workload_keys
    from trainprint.store.references import find_run
    from trainprint.store.store import Store

    if args.format == "superbench":
        return _export_results(args)
    if args.output is None:
        raise UsageError("name the archive: --output FILE")
    store = Store(args.store)
    named = [find_run(store, reference).run for reference in args.runs]
    keys = workload_keys(store) if args.baselines or args.all or not named else []
    states = [Baselines.at(store, key) for key in keys]
    runs = export_archive(store, args.output, store.ids("runs") if args.all else named, states)
    baselines = [baseline.run for state in states for baseline in state.current]
    words = f"Wrote {counted(len(runs), 'run')} and {counted(len(baselines), 'baseline')} to {args.output}"
    document = {"output": str(args.output), "runs": runs, "baselines": baselines}
    emit(args, document, lambda console: print_line(console, words))
    return 0


def _export_results(args: argparse.Namespace) -> int:
    from trainprint.store.references import find_run
    from trainprint.store.store import Store
    from trainprint.superbench.stored_runs import newest_results, result_of, write_results

    if args.all or args.baselines:
        raise UsageError("--all and --baselines are for archives")
    store = Store(args.store)
    results = [result_of(find_run(store, reference)) for reference in args.runs] or newest_results(store)
    paths = list(map(str, write_results(results, args.output or Path())))
    words = f"Wrote {counted(len(results), 'run')} to {' and '.join(paths)}"
    document = {"output": paths, "runs": [result.run.run for result in results]}
    emit(args, document, lambda console: print_line(console, words))
    return 0


def _import(args: argparse.Namespace) -> int:
    from trainprint.store.importing import import_archive
    from trainprint.store.store import Store

    result = import_archive(Store(args.store), args.file, args.on_conflict)

    def draw(console: "Console") -> None:
        added = f"{counted(len(result.runs), 'run')} and {counted(len(result.baselines), 'baseline')}"
        known = f" The store had {counted(len(result.known_runs), 'run')} already." if result.known_runs else ""
        print_line(console, f"Imported {added}.{known}")
        for verb, baselines in (("Kept", result.kept), ("Replaced", result.replaced)):
            for baseline in baselines:
                print_line(console, f"{verb} the store's own baseline of '{baseline.name}', run {baseline.run}.")

    moves = {"baselines": result.baselines, "kept": result.kept, "replaced": result.replaced}
    by_run = {name: [baseline.run for baseline in baselines] for name, baselines in moves.items()}
    emit(args, {"runs": result.runs, "known_runs": result.known_runs, **by_run}, draw)
    return 0
