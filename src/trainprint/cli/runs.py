"""`trainprint runs` and `trainprint show`."""

import argparse
from collections.abc import Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from trainprint.cli.output import Commands, add_command, console, emit
from trainprint.cli.tables import print_fields, print_line, print_table, warn, whole_number
from trainprint.core.platform import FieldKind, field_kind

if TYPE_CHECKING:
    import pyarrow as pa
    from rich.console import Console

    from trainprint.core.errors import StoreError
    from trainprint.store.records import Check, Run

_LISTED = ("run", "name", "node", "started", "status", "last_step", "fingerprint", "rerun_of", "faulted", "dry")
_MARKS = ("running", "rerun", "faulted", "dry", "non-finite")
_MAX_EPOCHS_SHOWN = 20
_MAX_IMPORTS_SHOWN = 20


def register(commands: Commands) -> None:
    runs = add_command(commands, "runs", _list, "List the stored runs, newest last.")
    runs.add_argument("--name", help="only the runs of this name")
    runs.add_argument("--node", help="only the runs on this node")
    runs.add_argument("--limit", type=whole_number, metavar="N", help="only the newest N")
    show = add_command(commands, "show", _show, "Show one run, with its checks.")
    show.add_argument("run", metavar="RUN", help="an id, a prefix of one, latest, NAME@latest or NAME@baseline")


def _list(args: argparse.Namespace) -> int:
    import pyarrow.compute as pc

    from trainprint.cli.columns import print_columns, print_json_rows
    from trainprint.store.index import equals
    from trainprint.store.store import Store

    def is_chosen(runs: "pa.Table") -> "pa.ChunkedArray":
        wanted = (equals(runs[name], value) for name in ("name", "node") if (value := getattr(args, name)) is not None)
        return reduce(pc.and_, wanted, runs["name"].is_valid())

    store = Store(args.store)
    problems: list[StoreError] = []
    runs = store.run_index(*_LISTED[1:], "nonfinite", "is_running").newest(args.limit, is_chosen, problems)
    warn(problems)
    if args.json:
        print_json_rows(runs.rename_columns({"file": "run"}).select(_LISTED))
    elif runs:
        print_columns(_as_shown(runs))
    else:
        print_line(console(), f"No runs to list in the store '{store.location}'.")
    return 0


def _as_shown(runs: "pa.Table") -> "pa.Table":
    import pyarrow as pa
    import pyarrow.compute as pc

    flags = runs["is_running"], runs["rerun_of"].is_valid(), runs["faulted"], runs["dry"], runs["nonfinite"]
    marks = (pc.if_else(flag, word, None) for word, flag in zip(_MARKS, flags, strict=True))
    status = pc.binary_join_element_wise(runs["status"], *marks, ", ", null_handling="skip")
    fingerprints = pc.utf8_slice_codeunits(runs["fingerprint"], 0, 12)
    columns = [runs["file"], runs["name"], runs["node"], status, runs["last_step"], fingerprints]
    return pa.table(columns, ["run", "name", "node", "status", "steps", "fingerprint"])


def _show(args: argparse.Namespace) -> int:
    from trainprint.store.check_index import checks_of
    from trainprint.store.references import find_run
    from trainprint.store.store import Store

    store = Store(args.store)
    run = find_run(store, args.run)
    problems: list[StoreError] = []
    checks = checks_of(store, run, problems)
    logs = store.log_paths(run.run)
    warn(problems)
    document = run.to_json() | {"checks": [check.to_json() for check in checks], "logs": logs}
    document["findings"] = [finding.to_json() for finding in run.reported_findings]
    emit(args, document, partial(_draw_run, run, checks, logs))
    return 0


def _format_status(run: "Run") -> str:
    from trainprint.store.snapshots import STILL_RUNNING

    flags = run.error == STILL_RUNNING, run.rerun_of, run.faulted, run.dry, run.nonfinite
    return ", ".join([run.status, *(word for word, applies in zip(_MARKS, flags, strict=True) if applies)])


def _without_long_lists(platform: Mapping[str, Any]) -> dict[str, Any]:
    """A framework that is not installed as a package brings thousands of modules."""
    fields = {name: value for name, value in platform.items() if field_kind(name) is not FieldKind.NOTE}
    for family in ("module", "package"):
        if len(names := [name for name in fields if name.startswith(f"{family}:")]) > _MAX_IMPORTS_SHOWN:
            for name in names[_MAX_IMPORTS_SHOWN:]:
                del fields[name]
            fields[f"{family}:..."] = f"{len(names) - _MAX_IMPORTS_SHOWN:,} more, which --json lists"
    return fields


def _draw_run(run: "Run", checks: list["Check"], logs: list[str], console: "Console") -> None:
    facts = {
        "name": run.name,
        "node": run.node,
        "started (UTC)": run.started,
        "status": _format_status(run),
        "error": run.error,
        "device fault": run.device_fault.reason if run.device_fault else None,
        "non-finite": run.where_nonfinite if run.nonfinite else None,
        "rerun of": run.rerun_of,
        "steps": f"{run.first_step} to {run.last_step}" if run.last_step >= run.first_step else "none",
        "fingerprint": run.fingerprint,
    }
    print_fields(console, f"Run {run.run}", facts)
    sections = {
        "Workload": run.workload,
        "Platform": _without_long_lists(run.platform),
        "Device": run.device.to_json(),
        "Metrics": run.metrics,
    }
    for title, fields in sections.items():
        print_fields(console, title, fields)
    if epochs := run.epochs[-_MAX_EPOCHS_SHOWN:]:
        console.print(
            f"\nEpochs (the last {len(epochs)})" if len(epochs) < len(run.epochs) else "\nEpochs", style="bold"
        )
        names = list(dict.fromkeys(name for epoch in epochs for name in epoch))
        print_table(console, names, ([epoch.get(name) for name in names] for epoch in epochs))
    verdicts = [f"{check.checked:%Y-%m-%d %H:%M:%S}  {check.verdict}: {check.reason}" for check in checks]
    findings = ["not examined"] if run.findings is None else list(map(str, run.reported_findings))
    for title, lines in {
        "Cases": [f"{case}: {outcome}" for case, outcome in run.probe.outcomes().items()] if run.probe else [],
        "Notes": run.notes,
        "Findings": findings,
        "Checks": verdicts or ["none"],
        "Logs": logs,
    }.items():
        if lines:
            console.print(f"\n{title}", style="bold")
        for line in lines:
            print_line(console, f"  {line}")
