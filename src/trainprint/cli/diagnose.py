"""`explain` and `audit`."""

import argparse
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainprint.cli.check import RUN_HELP
from trainprint.cli.jobs import add_job_arguments, print_settings, read_jobs
from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.tables import print_line, print_table, whole_number
from trainprint.cli.verdict_view import print_facts, print_findings, print_headline, print_paragraph
from trainprint.core.errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console

    from trainprint.diagnosis.audit import Audit, Variant
    from trainprint.diagnosis.explain import Explanation

_AUDIT_DEFAULTS = ["determinism=off"]
_AUDIT_EXIT_CODES = {True: 0, False: 1, None: 3}


def register(commands: Commands) -> None:
    explain = add_command(commands, "explain", _explain, "Replay up to the bad step or NaN, and name the operator.")
    explain.add_argument("run", metavar="RUN", help=RUN_HELP)
    explain.add_argument("--against", metavar="RUN", help="the other side (default: the baseline, else another run)")
    explain.add_argument("--output", type=Path, metavar="FOLDER", help="for the reproducer (default: ./explain-RUN)")
    explain.add_argument(
        "--save-step", type=whole_number, metavar="STEP", help="only store this step's operators, as the other side"
    )
    explain.set_defaults(script=[])
    explain.epilog = "End with '-- python train.py ...' to replay with that command in place of the stored one."

    audit = add_command(commands, "audit", _audit, "Test whether a training repeats, and find what makes it do so.")
    add_job_arguments(audit, sweeps=False)
    audit.add_argument("--runs", type=whole_number, default=5, help="how many runs must agree (default: 5)")
    audit.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a setting, a VARIABLE or num_workers: does it move the bits?",
    )


def _explain(args: argparse.Namespace) -> int:
    from trainprint.diagnosis.explain import default_counterpart, explain, is_about_nonfinite
    from trainprint.diagnosis.nonfinite import explain_nonfinite
    from trainprint.diagnosis.replay import Replayer
    from trainprint.launch.scratch import scratch_folder
    from trainprint.store.references import find_run
    from trainprint.store.store import Store

    store = Store(args.store)
    run = find_run(store, args.run)
    if run.workload.is_probe:
        raise UsageError(
            f"run {run.run} is of the probe, which names a wrong operator by itself: trainprint show {run.run}"
        )
    if run.guard:
        raise UsageError(
            f"run {run.run} is of a guarded job, whose verdict names the operator by itself: trainprint show {run.run}"
        )
    with scratch_folder() as scratch:
        replayer = Replayer(store, Store(scratch), args.script)
        if args.save_step is not None:
            path = replayer.save_step(run, args.save_step)
            emit(
                args, {"run": run.run, "step": args.save_step, "path": path}, partial(print_line, text=f"Saved {path}")
            )
            return 0
        against = find_run(store, args.against) if args.against else default_counterpart(store, run)
        if is_about_nonfinite(store, run, against, is_named=bool(args.against)):
            explanation = explain_nonfinite(replayer, run)
        elif against:
            explanation = explain(replayer, run, against, (args.output or Path(f"explain-{run.run}")).absolute())
        else:
            raise UsageError(
                f"run {run.run} has no baseline and no other run of its workload. Name one with --against."
            )
    emit(args, asdict(explanation), partial(_draw_explanation, explanation))
    return 0 if explanation.found else 3


def _draw_explanation(explanation: "Explanation", console: "Console") -> None:
    operator = explanation.operator
    word = "explained" if explanation.found else "not explained"
    subject = explanation.run
    if explanation.against:
        # The reason is worded as by `compare AGAINST RUN`.
        subject += f" (the second run) against {explanation.against} (the first)"
    print_headline(console, word, 0 if explanation.found else 3, subject)
    for text in (explanation.reason, *explanation.notes):
        print_paragraph(console, text)
    if operator:
        shapes = {"inputs": operator.input_shapes, "output": f"{operator.dtype}{operator.output_shape}"}
        print_facts(console, {**shapes, "reproducer": explanation.reproducer})


def _audit(args: argparse.Namespace) -> int:
    from trainprint.diagnosis.audit import Auditor
    from trainprint.launch.scratch import scratch_folder
    from trainprint.store.store import Store

    jobs = read_jobs(args, _AUDIT_DEFAULTS)
    if args.cfg:
        return print_settings(args, jobs)
    if args.runs < 2:
        raise UsageError("--runs must be 2 or more: one run agrees with nothing")
    varied = [_variants(args, vary) for vary in args.vary]
    store = Store(args.store)
    store.files.require_writable()
    with scratch_folder() as scratch:
        audit = Auditor(jobs[0][1], store, Store(scratch), args.runs).audit(varied)
    emit(args, asdict(audit), partial(_draw_audit, audit))
    return _AUDIT_EXIT_CODES[audit.reproducible]


def _variants(args: argparse.Namespace, vary: str) -> list["Variant"]:
    from trainprint.diagnosis.audit import Variant
    from trainprint.flows.configure import key_of_override

    key, _, listed = vary.partition("=")
    if len(values := listed.split(",")) < 2:
        raise UsageError(f"--vary {vary} needs two values or more, as in threads=1,2")
    if re.fullmatch(r"[A-Z][A-Z0-9_]*", key):
        settings = read_jobs(args, _AUDIT_DEFAULTS)[0][1]
        return [Variant(key, value, settings, {key: value}) for value in values]
    if key == "num_workers":
        settings = read_jobs(args, _AUDIT_DEFAULTS)[0][1]
        if not settings.script:
            raise UsageError("--vary num_workers needs a script: the built-in workloads have no data workers")
        if not all(value.isascii() and value.isdigit() for value in values):
            raise UsageError(f"--vary {vary} needs whole numbers, as in num_workers=0,2")
        return [Variant(key, value, settings, num_workers=int(value)) for value in values]
    others = [word for word in args.overrides if key_of_override(word) != key]
    each_args = [argparse.Namespace(**vars(args) | {"overrides": [*others, f"{key}={value}"]}) for value in values]
    return [
        Variant(key, value, read_jobs(each, _AUDIT_DEFAULTS)[0][1])
        for value, each in zip(values, each_args, strict=True)
    ]


def _draw_audit(audit: "Audit", console: "Console") -> None:
    word = {True: "reproducible", False: "not reproducible", None: "inconclusive"}[audit.reproducible]
    print_headline(console, word, _AUDIT_EXIT_CODES[audit.reproducible])
    for text in (audit.reason, *audit.notes):
        print_paragraph(console, text)
    for cause in audit.causes:
        print_paragraph(console, f"{cause.source}: {cause.reason}" if cause.source else cause.reason)
    print_findings(console, audit.findings)
    if audit.lines:
        console.print("\nAdd, before anything else runs:")
        for line in audit.lines:
            print_line(console, f"    {line}")
    if audit.variations:
        moves = {True: "yes", False: "no", None: "unknown"}
        rows = [(f"{v.setting}={v.value}", v.against, moves[v.moves_bits], v.reason) for v in audit.variations]
        console.print()
        print_table(console, ["setting", "against", "moves the bits", ""], rows)
    if audit.divergence and audit.divergence.kind != "input" and not audit.causes:
        console.print()
        print_line(console, f"To look for the operator: trainprint explain {audit.runs[-1]} --against {audit.runs[0]}")
