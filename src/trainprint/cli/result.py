"""`trainprint result`: SuperBench's diagnosis, summary and generate-baseline, with its flags."""

import argparse
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprint.cli.output import Commands, add_command, add_group, print_json
from trainprint.core.imports import quick_imports
from trainprint.core.text import printable

if TYPE_CHECKING:
    from trainprint.superbench.diagnosis import Diagnosis, Judgement
    from trainprint.superbench.table import ResultTable

_MAX_NODES_SHOWN = 20
_MAX_WARNINGS_SHOWN = 50
_MAX_DETAIL_SHOWN = 240
_MAX_DIGITS = 17

_Handler = Callable[[argparse.Namespace, list[str]], int]


def register(commands: Commands) -> None:
    group = add_group(commands, "result", "SuperBench's result commands, on its files and rules.")

    diagnosis = _add(group, "diagnosis", _diagnose, "Accept or reject each node by diagnosis rules.")
    _add_file(diagnosis, "--rule-file", "-r", "the diagnosis rules: a YAML file, or 'determinism'", required=True)
    _add_file(diagnosis, "--baseline-file", "-b", "the baseline that variance rules compare with")
    _add_format(diagnosis, ["excel", "json", "jsonl", "md", "html"])
    diagnosis.add_argument("--output-all", action="store_true", help="list every node, with its raw values")
    diagnosis.add_argument(
        "--allow-missing", action="store_true", help="let a missing value pass, except under failure_check"
    )
    diagnosis.add_argument("--exit-zero", action="store_true", help="exit 0 even when nodes are rejected")

    summary = _add(group, "summary", _summarize, "Statistics of metrics over all nodes.")
    _add_file(summary, "--rule-file", "-r", "the summary rules: a YAML file, or 'determinism'", required=True)
    _add_format(summary, ["md", "html", "excel"])

    baseline = _add(group, "generate-baseline", _generate_baseline, "Compute baseline.json from many nodes.")
    _add_file(baseline, "--summary-rule-file", "-sr", "the rules that choose and pool metrics", required=True)
    _add_file(baseline, "--diagnosis-rule-file", "-dr", "rules by which outliers are dropped (fix_threshold)")
    _add_file(baseline, "--baseline-file", "-b", "an earlier baseline, whose values are kept unless they are -1")


def _add(group: Commands, name: str, handler: _Handler, summary: str) -> argparse.ArgumentParser:
    parser = add_command(group, name, partial(_with_warnings, handler), summary)
    parser.add_argument(
        "--data-file",
        "-d",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="one or more results-summary.jsonl (default: each node's newest runs in the store)",
    )
    parser.add_argument("--output-dir", type=Path, metavar="FOLDER", help="default: outputs/<date and time>")
    parser.add_argument(
        "--decimal-place-value", type=_digits, default=2, metavar="N", help="digits to round to (default: 2)"
    )
    return parser


def _add_file(parser: argparse.ArgumentParser, flag: str, short: str, text: str, required: bool = False) -> None:
    parser.add_argument(flag, short, type=Path, required=required, metavar="FILE", help=text)


def _add_format(parser: argparse.ArgumentParser, formats: list[str]) -> None:
    parser.add_argument("--output-file-format", choices=formats, default=formats[0], help=f"default: {formats[0]}")


def _digits(text: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_DIGITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {_MAX_DIGITS}")
    return int(text)


def _with_warnings(handler: _Handler, args: argparse.Namespace) -> int:
    """Run a command and print its warnings, even if it fails, since they often explain the failure."""
    args.output_dir = args.output_dir or Path("outputs", datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
    warnings: list[str] = []
    try:
        # These commands are short, and make no cycles for the garbage collector to find.
        with quick_imports():
            return handler(args, warnings)
    finally:
        for warning in warnings[:_MAX_WARNINGS_SHOWN]:
            print(f"trainprint: warning: {printable(warning)}", file=sys.stderr)
        if len(warnings) > _MAX_WARNINGS_SHOWN:
            print(f"trainprint: {len(warnings)} warnings in all; --json lists them.", file=sys.stderr)


def _load_table(args: argparse.Namespace) -> "ResultTable":
    """Read the results from the data files, the store, or both."""
    from trainprint.superbench.table import TableBuilder, read_data_files

    builder = TableBuilder()
    if args.data_file:
        read_data_files(args.data_file, builder)
    if args.store or not args.data_file:
        from trainprint.store.store import Store
        from trainprint.superbench.stored_runs import by_node, newest_results

        store = Store(args.store)
        for node, metrics in by_node(newest_results(store)).items():
            builder.add(node, list(metrics), list(metrics.values()), source=store.location, place=f"node '{node}'")
    return builder.build()


def _rule_file(path: Path, kind: str) -> Path:
    """Resolve `determinism` to the rules that come with trainprint, unless a file has that name."""
    if str(path) != "determinism" or path.is_file():
        return path
    return Path(str(files("trainprint.conf")), "superbench", f"determinism-{kind}.yaml")


def _diagnose(args: argparse.Namespace, warnings: list[str]) -> int:
    from trainprint.superbench.baseline import read_baseline
    from trainprint.superbench.diagnosis import diagnose
    from trainprint.superbench.outputs import DiagnosisSheet, write_diagnosis
    from trainprint.superbench.rules import read_diagnosis_rules

    rules = read_diagnosis_rules(_rule_file(args.rule_file, "diagnosis"), warnings)
    baseline = read_baseline(args.baseline_file) if args.baseline_file else None
    table = _load_table(args)
    diagnosis = diagnose(table, rules, baseline, warnings, allow_missing=args.allow_missing)
    sheet = DiagnosisSheet(table, diagnosis, args.output_all, warnings)
    path = write_diagnosis(sheet, args.output_dir, args.output_file_format, args.decimal_place_value)

    # A node is as bad as its worst run.
    order = ["rejected", "inconclusive", "accepted"]
    worst: dict[str, Judgement] = {}
    for judgement in sorted(diagnosis.judgements, key=lambda judgement: order.index(judgement.verdict)):
        worst.setdefault(judgement.node, judgement)
    nodes = list(worst.values())
    listed = [{"node": n.node, "verdict": n.verdict, "categories": n.categories, "issues": n.issues} for n in nodes]
    _report(args, path, warnings, {"verdict": nodes[0].verdict, "nodes": listed}, _verdict_lines(nodes, diagnosis))
    if nodes[0].verdict == "rejected" and not args.exit_zero:
        return 1
    return 3 if any(node.verdict == "inconclusive" for node in nodes) else 0


def _verdict_lines(nodes: Sequence["Judgement"], diagnosis: "Diagnosis") -> list[str]:
    from trainprint.superbench.names import format_names

    failed = [node for node in nodes if node.verdict != "accepted"]
    rejected = sum(node.verdict == "rejected" for node in failed)
    counts = f"{len(nodes) - len(failed)} accepted, {rejected} rejected"
    if rejected < len(failed):
        counts += f", {len(failed) - rejected} inconclusive (a value, the baseline or a rule needs fixing)"
    noun = "node" if len(nodes) == 1 else "nodes"
    lines = [f"{nodes[0].verdict.upper()}: of {len(nodes)} {noun}, {counts}."]
    if diagnosis.unchecked:
        lines[0] += f" Not checked, because no metric matches: {format_names(diagnosis.unchecked)}."
    for node in failed[:_MAX_NODES_SHOWN]:
        details = node.details if len(node.details) <= _MAX_DETAIL_SHOWN else f"{node.details[:_MAX_DETAIL_SHOWN]}..."
        lines.append(f"  {node.node}  [{', '.join(node.categories)}]  {details}")
    if len(failed) > _MAX_NODES_SHOWN:
        lines.append(f"  and {len(failed) - _MAX_NODES_SHOWN} more")
    at_fault = {run.node for run in diagnosis.judgements if run.verdict == "rejected" and not run.only_missing}
    if incomplete := [node.node for node in failed if node.verdict == "rejected" and node.node not in at_fault]:
        names = format_names(incomplete)
        lines.append(f"Rejected only for missing metrics: {names}. If that is expected, add --allow-missing.")
    return lines


def _summarize(args: argparse.Namespace, warnings: list[str]) -> int:
    from trainprint.superbench.outputs import write_summary
    from trainprint.superbench.rules import read_summary_rules
    from trainprint.superbench.summary import summarize

    rules = read_summary_rules(_rule_file(args.rule_file, "summary"), warnings)
    table = _load_table(args)
    summary = summarize(table, rules, args.decimal_place_value, warnings)
    path = write_summary(table, summary, args.output_dir, args.output_file_format)
    figures = [{"category": name, **figure._asdict()} for name, figures in summary.items() for figure in figures]
    _report(args, path, warnings, {"summary": figures}, [f"Figures: {len(figures)}. Runs: {len(table.nodes)}."])
    return 0


def _generate_baseline(args: argparse.Namespace, warnings: list[str]) -> int:
    from trainprint.superbench.baseline import generate_baseline, read_baseline
    from trainprint.superbench.outputs import write_baseline
    from trainprint.superbench.rules import read_diagnosis_rules, read_summary_rules

    rules = read_summary_rules(_rule_file(args.summary_rule_file, "summary"), warnings)
    trimming_file = args.diagnosis_rule_file and _rule_file(args.diagnosis_rule_file, "diagnosis")
    trimming = read_diagnosis_rules(trimming_file, warnings) if trimming_file else None
    earlier = read_baseline(args.baseline_file) if args.baseline_file else {}
    table = _load_table(args)
    baseline = generate_baseline(table, rules, trimming, earlier, args.decimal_place_value, warnings)
    path = write_baseline(baseline, args.output_dir)
    document = {"baseline": {name: float(number) for name, number in baseline.items()}}
    _report(args, path, warnings, document, [f"Metrics: {len(baseline)}. Runs: {len(table.nodes)}."])
    return 0


def _report(
    args: argparse.Namespace, path: Path, warnings: list[str], document: dict[str, Any], lines: list[str]
) -> None:
    if args.json:
        print_json({**document, "output": str(path), "warnings": warnings})
    else:
        print(*map(printable, [*lines, f"Wrote {path}"]), sep="\n")
