"""`selftest`."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.tables import print_table, whole_number
from trainprint.cli.verdict_view import print_headline, print_paragraph
from trainprint.core.errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console

_MIN_FAULTS, _MAX_FAULTS = 24, 1_000_000
_FAULTS_FOR_EACH_CASE = 24
_TRIALS_OF_A_CHANGE = 2
_GOALS = {
    "caught_at_its_step": "every fault that changed a recorded tensor is caught, at its step",
    "placed_to_the_bit": "every single flip is placed to element and bit",
    "no_false_alarm": "no false alarm",
    "no_healthy_change_drains": "no healthy change drains the node",
    "no_fault_passes": "no fault passes, or is called harmless",
    "every_harmless_change_passes": "every harmless change is equal or rounding",
    "every_bug_caught": "every bug is caught",
    "most_bugs_placed": "nine in ten bugs are named where they were planted",
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "selftest", _selftest, "Plant faults on this machine, and score their detection.")
    parser.add_argument("overrides", nargs="*", metavar="device=DEVICE", help="auto (the default), cpu or cuda:N")
    parser.add_argument(
        "--faults", type=whole_number, default=288, metavar="N", help="and as many clean runs (default: %(default)s)"
    )
    parser.add_argument("--seed", type=whole_number, default=0, help="chooses the faults (default: %(default)s)")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--blame", action="store_true", help="instead, test who is blamed when a script's bits change")
    other.add_argument("--diff", action="store_true", help="instead, test that diff tells rounding from bugs")


def _selftest(args: argparse.Namespace) -> int:
    if args.blame:
        return _test_blame(args)
    if args.diff:
        return _test_diff(args)
    if not _MIN_FAULTS <= args.faults <= _MAX_FAULTS:
        raise UsageError(f"--faults must be from {_MIN_FAULTS} to {_MAX_FAULTS:,}")
    for override in args.overrides:
        if not override.startswith("device=") or override == "device=all":
            raise UsageError(f"selftest takes just one setting, device=auto, cpu or cuda:N, and not '{override}'")
    document = {"seed": args.seed, **_scores(args.overrides, args.seed, args.faults)}
    emit(args, document, partial(_draw, document))
    return int(document["exit_code"])


def _test_blame(args: argparse.Namespace) -> int:
    import tempfile
    from pathlib import Path

    from trainprint.core.progress import announce
    from trainprint.flows.configure import configure
    from trainprint.flows.driver import Driver
    from trainprint.selftest import blame, blame_cases
    from trainprint.store.records import Check
    from trainprint.store.store import Store

    if args.overrides:
        raise UsageError("--blame tests the verdicts and not a device, so it takes no settings")
    overrides = ["orchestrator=none", "name=blame", "baseline.missing=create", "check.allow_drift=true"]

    def run(store: Store, command: list[str]) -> Check:
        with Driver(store) as driver:
            return driver.run(configure(overrides, script=command))

    cases, outcomes = [*blame_cases.healthy_cases(), *blame_cases.fault_cases()], []
    with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
        for outcome in blame.try_blame_cases(cases, run, Path(folder)):
            outcomes.append(outcome)
            announce(
                f"case {len(outcomes)} of {len(cases)}, {outcome['group']}, {outcome['case']}: {outcome['verdict']}"
            )
    document = blame.score_blame(outcomes)
    emit(args, document, partial(_draw_blame, document))
    return int(document["exit_code"])


def _draw_blame(document: dict[str, Any], console: "Console") -> None:
    rows = [
        (group, counts.total(), ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
        for group, counts in document["by"].items()
    ]
    print_table(console, ["change or fault", "cases", "verdicts"], rows)
    console.print()
    for case in document["cases"]:
        if not case["right"]:
            print_paragraph(console, f"Wrong: {case['group']}, {case['case']}: {case['verdict']}. {case['reason']}")
    _print_goals(document, console)
    counts, code = document["counts"], document["exit_code"]
    words = "{healthy} healthy changes and {faults} faults, of which {faults_drained} reached drain".format(**counts)
    print_headline(console, "failed" if code else "passed", code, words)


def _test_diff(args: argparse.Namespace) -> int:
    import tempfile
    from pathlib import Path

    from trainprint.core.progress import announce
    from trainprint.selftest.diff_campaign import score_diffs, try_trials
    from trainprint.selftest.diff_cases import draw_trials

    if args.overrides:
        raise UsageError("--diff tests the method and not a device, so it takes no settings")
    trials, outcomes = draw_trials(args.seed, _TRIALS_OF_A_CHANGE), []
    announce("calibrating each model in fp32 and in bf16")
    with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
        for outcome in try_trials(trials, Path(folder)):
            outcomes.append(outcome)
            announce(
                "trial {} of {}, {model} in {precision}, {change}: {result}".format(
                    len(outcomes), len(trials), **outcome
                )
            )
    document = {"seed": args.seed, **score_diffs(outcomes)}
    emit(args, document, partial(_draw_diffs, document))
    return int(document["exit_code"])


def _draw_diffs(document: dict[str, Any], console: "Console") -> None:
    from trainprint.selftest.diff_campaign import METHODS

    counts, code = document["counts"], document["exit_code"]
    rows = [
        (name, ", ".join(f"{count} {result}" for result, count in each.items()))
        for name, each in document["by"].items()
    ]
    print_table(console, ["change", "results"], rows)
    console.print()
    print_table(
        console,
        ["method", f"bugs caught, of {counts['bugs']}", f"false alarms, of {counts['harmless']}"],
        [(METHODS[name], *scores.values()) for name, scores in document["methods"].items()],
    )
    console.print()
    for case in document["cases"]:
        if not case["right"] or case["is_bug"] != case["is_placed"]:
            word = "Misplaced" if case["right"] else "Wrong"
            print_paragraph(console, "{}: {model} in {precision}, {change}: {result}. {reason}".format(word, **case))
    _print_goals(document, console)
    words = "{harmless} harmless changes and {bugs} bugs, of which {placed} were placed".format(**counts)
    print_headline(console, "failed" if code else "passed", code, words)


def _print_goals(document: dict[str, Any], console: "Console") -> None:
    for goal, is_reached in document["goals"].items():
        print_paragraph(console, f"{'Reached' if is_reached else 'NOT reached'}: {_GOALS[goal]}.")


def _scores(overrides: list[str], seed: int, faults: int) -> dict[str, Any]:
    import tempfile
    from pathlib import Path

    from trainprint.core.progress import progress_bar
    from trainprint.flows.configure import configure
    from trainprint.flows.driver import Driver
    from trainprint.selftest.faults import MODELS, overrides_of
    from trainprint.selftest.launch import campaign
    from trainprint.selftest.score import Score
    from trainprint.selftest.verdict_cases import draw_cases, try_cases
    from trainprint.store.store import Store

    def shown(trials: Iterator[Any]) -> Iterator[Any]:
        with progress_bar("faulty and clean trainings") as progress:
            for number, trial in enumerate(trials, 1):
                progress(number, 2 * faults)
                yield trial

    common = ["orchestrator=none", "baseline.missing=create", "engine=single", *overrides]
    models = {model: configure([*overrides_of(model), *common]) for model in MODELS}
    cases = draw_cases(seed)[: faults // _FAULTS_FOR_EACH_CASE]
    with tempfile.TemporaryDirectory(prefix="trainprint-") as name:
        folder = Path(name)
        with campaign(models, seed, faults, folder) as trials, Driver(Store(folder / "store")) as driver:
            flow = list(try_cases(cases, models["lstm"], driver.run, folder))
            return Score(shown(trials)).to_json(flow)


def _draw(document: dict[str, Any], console: "Console") -> None:
    from trainprint.selftest.score import METHODS

    counts, code = document["counts"], document["exit_code"]
    print_paragraph(
        console,
        "Of {faults:,} faults, {changed_no_bit:,} changed no bit, {masked:,} were masked before any recorded tensor, "
        "and {visible:,} changed one. There were {clean:,} clean runs.".format(**counts),
    )
    tables = [
        (
            ["method", f"caught, of {counts['visible']:,}", "at its step", "false alarms"],
            [(METHODS[name], *scores.values()) for name, scores in document["methods"].items()],
        ),
        (
            ["site", "changed no bit", "masked", "changed a recorded tensor", "caught at its step"],
            [(site, *group.values()) for site, group in document["by"]["site"].items()],
        ),
        (
            ["through the whole chain", "verdict", "recurrence", "right"],
            [(c["case"], c["verdict"], c["recurrence"], "yes" if c["right"] else "NO") for c in document["flow"]],
        ),
    ]
    for headers, rows in tables:
        console.print()
        print_table(console, headers, rows)
    console.print()
    print_paragraph(
        console,
        "The right tensor was named for {right_tensor:,} faults, and the right cause for {right_cause:,}. Of "
        "{single_flips:,} single flips, {placed:,} were placed to element and bit. A wrong element or bit was named "
        "{misplaced:,} times.".format(**counts),
    )
    if counts["clean_differed"]:
        print_paragraph(console, f"{counts['clean_differed']:,} clean runs really differed: suspect this machine.")
    _print_goals(document, console)
    print_headline(
        console, "failed" if code else "passed", code, f"{document['device']['model']}, seed {document['seed']}"
    )
