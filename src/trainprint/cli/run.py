"""`run`, `probe` and `record`."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from trainprint.cli.jobs import add_job_arguments, add_overrides, print_settings, read_jobs
from trainprint.cli.output import Commands, add_command, console, emit
from trainprint.cli.tables import print_table
from trainprint.cli.verdict_view import draw_check, draw_epochs, draw_log_end, draw_run, print_headline, print_paragraph
from trainprint.core.errors import UsageError
from trainprint.core.findings import Finding
from trainprint.core.text import counted
from trainprint.core.verdict import worst

if TYPE_CHECKING:
    from rich.console import Console

    from trainprint.jobs.results import JobResult
    from trainprint.store.records import Run
    from trainprint.store.store import Store

_RECORD_FIELDS = {
    *("run", "name", "node", "status", "error", "fingerprint", "last_step", "nonfinite", "metrics", "epochs", "notes"),
    *("first_nonfinite", "device_fault"),
}


def register(commands: Commands) -> None:
    summary = "Train, fingerprint every tensor, and compare the run with its baseline."
    add_job_arguments(add_command(commands, "run", partial(_run_jobs, judge=True), summary))
    summary = "Check this machine with arithmetic whose right answers are known. It needs no baseline."
    probe = add_command(commands, "probe", _probe, summary)
    add_overrides(probe, "device=all, duration=10m or engine.ranks=8")
    probe.set_defaults(multirun=False, cfg=False, model=None, enable_determinism=False, deterministic_seed=None)
    summary = "Train and store a run, without a verdict."
    add_job_arguments(add_command(commands, "record", partial(_run_jobs, judge=False), summary))


def _probe(args: argparse.Namespace) -> int:
    if any(word.lstrip("+").startswith("workload=") for word in args.overrides):
        raise UsageError("the probe is a workload itself. For another one, use 'trainprint run'.")
    return _run_jobs(args, judge=True, defaults=["workload=probe", "orchestrator=none"])


def _run_jobs(args: argparse.Namespace, *, judge: bool, defaults: Sequence[str] = ()) -> int:
    from trainprint.flows.driver import Driver
    from trainprint.store.store import Store

    jobs = read_jobs(args, defaults)
    if args.cfg:
        return print_settings(args, jobs)
    store, results = Store(args.store), []
    with Driver(store) as driver:
        for result in driver.run_jobs(jobs, judge=judge):
            results.append(result)
            if not driver.is_silent:
                for run in _runs_of(store, result):
                    draw_log_end(store, run, console(stderr=True))
        lead = worst(results)
        if args.multirun or jobs[0][1].device == "all":
            documents = [{"overrides": each.overrides, "run": None, **_as_json(each, judge)} for each in results]
            document = ({"verdict": lead.verdict} if judge else {}) | {"jobs": documents, "exit_code": lead.exit_code}
            draw = partial(_draw_sweep, document)
        elif lead.error:
            raise lead.error
        else:
            document, draw = _as_json(lead, judge), partial(_draw_job, store, lead)
        if not driver.is_silent:
            emit(args, document, draw)
            sys.stdout.flush()
    return lead.exit_code


def _runs_of(store: "Store", result: "JobResult") -> list["Run"]:
    if result.check:
        return [store.run(run_id) for run_id in (result.check.run, result.check.rerun) if run_id]
    return [result.run] if result.run else []


def _as_json(result: "JobResult", judge: bool) -> dict[str, Any]:
    if result.check:
        return result.check.to_json()
    if result.run and not result.error:
        fields = {name: value for name, value in result.run.to_json().items() if name in _RECORD_FIELDS}
        fields["findings"] = [finding.to_json() for finding in result.run.reported_findings]
    elif judge:
        fields = {"verdict": result.verdict, "reason": str(result.error)}
    else:
        fields = {"status": "refused", "error": str(result.error)}
    return fields | {"exit_code": result.exit_code}


def _draw_job(store: "Store", result: "JobResult", screen: "Console") -> None:
    run = _runs_of(store, result)[0]
    draw_epochs(run, screen)
    if result.check:
        draw_check(result.check, screen)
    else:
        draw_run(run, screen)


def _draw_sweep(document: dict[str, Any], screen: "Console") -> None:
    word, detail = ("verdict", "reason") if "verdict" in document else ("status", "error")
    jobs = [(" ".join(job["overrides"]) or "(no sweep)", job) for job in document["jobs"]]
    print_table(screen, ["job", word, "run"], [(name, job[word], job["run"]) for name, job in jobs])
    for name, job in jobs:
        if job["exit_code"]:
            print_paragraph(screen, f"{name}: {job[detail]}")
        for finding in Finding.list_from_json(job.get("findings", ())):
            print_paragraph(screen, f"{name}: finding {finding}")
    code = document["exit_code"]
    print_headline(screen, document.get("verdict", "failed" if code else "recorded"), code, counted(len(jobs), "job"))
