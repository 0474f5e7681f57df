"""Runs, verdicts and comparisons as people see them in a terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainprint.cli.tables import cell, print_line, print_table
from trainprint.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console

    from trainprint.comparison.runs import Comparison
    from trainprint.core.diff_result import Diff
    from trainprint.core.findings import Finding
    from trainprint.store.records import Check, Run
    from trainprint.store.store import Store

_LOG_LINES = 15
_SPREAD_ROWS = 8


def print_headline(console: "Console", word: str, exit_code: int, subject: str = "") -> None:
    console.print(
        word.upper(), style={0: "bold green", 1: "bold red"}.get(exit_code, "bold yellow"), end="  " if subject else ""
    )
    print_line(console, subject)


def print_paragraph(console: "Console", text: str) -> None:
    """Print text, wrapped at words on a terminal and on one line for a pipe."""
    console.print(printable(text), soft_wrap=not console.is_terminal)


def print_facts(console: "Console", facts: Mapping[str, Any]) -> None:
    for name, value in facts.items():
        if value:
            print_line(console, f"  {name:<12}{value}")


def print_findings(console: "Console", findings: Sequence["Finding"]) -> None:
    for finding in findings:
        print_paragraph(console, f"Finding {finding}")


def draw_check(check: "Check", console: "Console") -> None:
    from trainprint.verdicts.advice import advice_on

    device = f" ({check.device.name})" if check.device.name else ""
    drill = ", a drill" if check.drill else ""
    print_headline(console, check.headline, check.exit_code, f"{cell(check.name)} on {check.node}{device}{drill}")
    for text in (check.reason, *check.notes):
        print_paragraph(console, text)
    print_findings(console, check.findings)
    facts = {"run": check.run, "rerun": check.rerun, "baseline": check.baseline, "report": check.report}
    print_facts(console, _work_done(check.metrics) | facts)
    if check.next != "none":
        print_paragraph(console, f"Next: {advice_on(check)}")


def draw_run(run: "Run", console: "Console") -> None:
    print_headline(console, "recorded" if run.complete else run.status, 0 if run.complete else 3, cell(run.name))
    fault = f"A device fault: {run.device_fault.reason}" if run.device_fault else None
    for text in filter(None, (run.error, fault, run.where_nonfinite if run.nonfinite else None, *run.notes)):
        print_paragraph(console, text)
    print_findings(console, run.reported_findings)
    facts = {"run": run.run, "steps": run.last_step, "fingerprint": run.fingerprint}
    print_facts(console, _work_done(run.metrics) | facts)


def draw_epochs(run: "Run", console: "Console") -> None:
    if len(run.epochs) > 1:
        print_table(
            console, list(run.epochs[-1]), [[row.get(name) for name in run.epochs[-1]] for row in run.epochs[-10:]]
        )


def draw_comparison(comparison: "Comparison", console: "Console") -> None:
    print_headline(console, "equal" if comparison.equal else "different", 0 if comparison.equal else 1)
    for text in (comparison.reason, *comparison.notes):
        print_paragraph(console, text)
    if spread := comparison.spread:
        shown: Sequence[Any] = (
            spread
            if len(spread) <= _SPREAD_ROWS
            else [*spread[: _SPREAD_ROWS - 2], spread[len(spread) // 2 + 2], spread[-1]]
        )
        rows = [
            (
                each.step,
                f"{each.differing} of {each.compared}",
                _format_size(each.loss_size),
                _format_size(each.norm_size),
            )
            for each in shown
        ]
        console.print()
        print_table(
            console,
            ["step", "tensors that differ", "loss, relative difference", "norms, largest relative difference"],
            rows,
        )
    if comparison.changes:
        console.print()
        print_table(
            console, ["changed", "first", "second"], [(name, *pair) for name, pair in comparison.changes.items()]
        )


def draw_diff(diff: "Diff", console: "Console") -> None:
    print_headline(console, diff.result, diff.exit_code, " against ".join(reversed(diff.runs)))
    for text in (diff.reason, *diff.notes):
        print_paragraph(console, text)
    facts: dict[str, Any] = {}
    if first := diff.first:
        facts = {"module": first.module, "line": first.source, first.kind: f"{first.tensor}, at step {first.step}"}
    print_facts(console, {**facts, "resolution": diff.resolution and f"{diff.resolution:.1e}", "report": diff.report})


def draw_log_end(store: "Store", run: "Run", console: "Console") -> None:
    """Print the end of a failed run's log. A script's output has already been shown."""
    if run.complete or (run.settings or {}).get("script"):
        return
    logs = store.logs(run.run)
    named = tuple(f"/rank-{rank}.log" for rank in re.findall(r"\brank (\d+)", run.error or ""))
    for path, text in ({path: text for path, text in logs.items() if path.endswith(named) and text} or logs).items():
        if lines := text.splitlines()[-_LOG_LINES:]:
            print_line(console, f"The end of {path}:")
            for line in lines:
                print_line(console, f"  | {line}")


def format_metrics(metrics: Mapping[str, Any]) -> str:
    quality = [
        f"{name.replace('_', ' ')} {value:.4g}"
        for name, value in metrics.items()
        if name.startswith(("train_", "eval_")) and value is not None
    ]
    step_time = metrics.get("step_time_mean_ms")
    return ", ".join(quality + ([f"{step_time:,.1f} ms a step"] if step_time else []))


def _work_done(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The probe trains nothing. What counts there is how busy it kept the device."""
    share, milliseconds = metrics.get("computing_share"), metrics.get("step_time_mean_ms")
    if share is None or milliseconds is None:
        return {"training": format_metrics(metrics)}
    return {"probing": f"{milliseconds / 1000:,.1f} s a round, {share:.0%} of it computing"}


def _format_size(size: float | None) -> str:
    if size is None:
        return "not kept"
    return f"{size:.1e}" if size else "none"
