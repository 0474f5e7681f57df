"""`run` and `record`."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from trainprint.cli.devices import over_devices
from trainprint.cli.jobs import Jobs, add_job_arguments, print_settings, read_jobs
from trainprint.cli.output import Commands, add_command, console, emit
from trainprint.cli.tables import counted, print_table
from trainprint.cli.verdict_view import draw_check, draw_epochs, draw_log_end, draw_run, print_headline, print_paragraph
from trainprint.core.errors import TrainprintError

if TYPE_CHECKING:
    from rich.console import Console

    from trainprint.core.settings import Settings
    from trainprint.flows.orchestrator import Orchestrator
    from trainprint.store.store import Store

Outcome = tuple[dict[str, Any], Callable[["Console"], None]]
"""A job's JSON document, which has an `exit_code`, and what draws it for people."""
DoJob = Callable[["Orchestrator", "Store", "Settings"], Outcome]
_WORST_EXIT_FIRST = (1, 2, 3, 0)


def register(commands: Commands) -> None:
    summary = "Train, fingerprint, and check against the baseline: the main job."
    add_job_arguments(add_command(commands, "run", partial(_command, _run), summary))
    add_job_arguments(add_command(commands, "record", partial(_command, _record), "Train and store a run; no verdict."))


def _command(do_job: DoJob, args: argparse.Namespace) -> int:
    from trainprint.flows.orchestrator import Orchestrator
    from trainprint.store.store import Store

    jobs = read_jobs(args)
    if args.cfg:
        return print_settings(args, jobs)
    store = Store(args.store)
    with Orchestrator(store) as orchestrator:
        if args.multirun or jobs[0][1].device == "all":
            each_job = partial(do_job, orchestrator, store)
            document, draw = _sweep(*over_devices(store, each_job, jobs), judged=do_job is _run)
        else:
            document, draw = do_job(orchestrator, store, jobs[0][1])
        if not orchestrator.is_silent:
            emit(args, document, draw)
            sys.stdout.flush()
    return int(document["exit_code"])


def _run(orchestrator: "Orchestrator", store: "Store", settings: "Settings") -> Outcome:
    check = orchestrator.run(settings)
    runs = [store.run(run_id) for run_id in (check.run, check.rerun) if run_id]
    for run in [] if orchestrator.is_silent else runs:
        draw_log_end(store, run, console(stderr=True))

    def draw(screen: "Console") -> None:
        for run in runs[:1]:
            draw_epochs(run, screen)
        draw_check(check, screen)

    return check.to_json(), draw


def _record(orchestrator: "Orchestrator", store: "Store", settings: "Settings") -> Outcome:
    run = orchestrator.record(settings)
    if not orchestrator.is_silent:
        draw_log_end(store, run, console(stderr=True))
    shown = (
        "run",
        "name",
        "node",
        "status",
        "error",
        "fingerprint",
        "last_step",
        "nonfinite",
        "metrics",
        "epochs",
        "notes",
    )
    document = {name: value for name, value in run.to_json().items() if name in shown}

    def draw(screen: "Console") -> None:
        draw_epochs(run, screen)
        draw_run(run, screen)

    return document | {"exit_code": 0 if run.complete else 3}, draw


def _sweep(do_job: Callable[["Settings"], Outcome], jobs: Jobs, *, judged: bool) -> Outcome:
    """Every job runs, whatever becomes of those before it."""
    from trainprint.core.progress import announce
    from trainprint.verdicts.rules import worst

    word, detail = ("verdict", "reason") if judged else ("status", "error")
    documents = []
    for number, (swept, settings) in enumerate(jobs, 1):
        announce(f"job {number} of {len(jobs)}: {' '.join(swept)}")
        try:
            document = do_job(settings)[0]
        except TrainprintError as error:
            document = {word: "inconclusive" if judged else "refused", detail: str(error), "exit_code": error.exit_code}
        documents.append({"overrides": swept, "run": None, **document})
    code = min((each["exit_code"] for each in documents), key=_WORST_EXIT_FIRST.index)
    overall = {"verdict": worst(each["verdict"] for each in documents)} if judged else {}

    def draw(screen: "Console") -> None:
        names = [" ".join(each["overrides"]) or "(no sweep)" for each in documents]
        print_table(
            screen,
            ["job", word, "run"],
            [(n, each[word], each["run"]) for n, each in zip(names, documents, strict=True)],
        )
        for name, each in zip(names, documents, strict=True):
            if each["exit_code"]:
                print_paragraph(screen, f"{name}: {each[detail]}")
        print_headline(
            screen, overall.get("verdict", "failed" if code else "recorded"), code, counted(len(jobs), "job")
        )

    return {**overall, "jobs": documents, "exit_code": code}, draw
