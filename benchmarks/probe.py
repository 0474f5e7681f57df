"""Runs each case of the probe, on the accelerator if there is one: `python -m benchmarks.probe [SECONDS_A_CASE]`.

It gives each case's outcome, where its time went, and the rate of its products beside a loop of the bare operator.
"""

import secrets
import statistics
import sys
import traceback
from time import perf_counter

import torch

from trainprint.probe.cases import cases_for
from trainprint.probe.hardware import family_of
from trainprint.probe.operators import exact_settings
from trainprint.probe.problem import Case
from trainprint.probe.rounds import run_round
from trainprint.probe.trial import Trial

ROUND_SECONDS = 8
PARTS = ("computing", "comparing")


def bare_rate(trial: Trial, device: torch.device, seconds: float) -> float:
    """The executions a second of the same operator on the same operands, with no check: for a product, torch.mm."""
    problem = trial.problem
    operands = [operand.on(device) for operand in problem.operands]
    repeats = max(2, round(seconds * trial.executions / trial.computing_seconds))
    with exact_settings(tf32=trial.case.dtype == "tf32"):
        wait(device)
        began = perf_counter()
        for _ in range(repeats):
            problem.operator(*operands, **problem.options)
        wait(device)
    return repeats / (perf_counter() - began)


def wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def outcome(trial: Trial) -> str:
    if trial.wrong:
        return f"{trial.wrong.kind.upper()}: {trial.wrong.description}"
    return f"skipped: {trial.skipped}" if trial.skipped else "exact"


def report_case(case: Case, seed: int, device: torch.device, seconds: float) -> tuple[str, float | None]:
    """Return the case's outcome with its figures, and for a product its rate beside the bare operator's."""
    began = perf_counter()
    (trial,) = run_round([case], [seed, 0], device, 0)
    first = perf_counter() - began
    if not (trial.wrong or trial.skipped):
        (trial,) = run_round([case], [seed, 1], device, seconds)
    if trial.wrong or trial.skipped:
        return outcome(trial), None
    busy = trial.computing_seconds + trial.comparing_seconds
    line = f"exact {first:5.2f} {trial.executions:5} {trial.comparing_seconds / busy:4.0%}"
    if case.kind != "product":
        return line, None
    ratio = trial.executions / busy / bare_rate(trial, device, seconds / 2)
    return f"{line} {trial.problem.flops * trial.executions / busy / 1e12:8.3f} {ratio:5.2f}", ratio


def main(seconds: float = 0.3) -> int:
    has_accelerator = torch.accelerator.is_available()
    device = torch.device(torch.accelerator.current_accelerator().type, 0) if has_accelerator else torch.device("cpu")
    torch.set_num_threads(1)
    seed, cases = secrets.randbits(32), cases_for(device)
    print(f"{family_of(device)}, torch {torch.__version__}, seed {seed}")
    print("Each case: seconds for its first use, executions, share of comparing, TFLOP/s checked, and that over bare.")
    exact, ratios, failed = [], [], 0
    for case in cases:
        try:
            line, ratio = report_case(case, seed, device, seconds * case.share)
        except Exception:
            line, ratio = f"ERROR: {traceback.format_exc(limit=-2)[-500:]}", None
        print(f"{case.name:44}{line}", flush=True)
        if line.startswith("exact"):
            exact.append(case)
        if ratio:
            ratios.append(ratio)
        failed += not line.startswith(("exact", "skipped", "INEXACT"))
    print(f"{len(exact)} of {len(cases)} cases are exact, and {failed} failed.")
    print(f"Checked products beside bare ones: median {statistics.median(ratios):.2f}, least {min(ratios):.2f}.")
    for number in (2, 3):
        began = perf_counter()
        trials = list(run_round(exact, [seed, number], device, ROUND_SECONDS))
        total = perf_counter() - began
        computing, comparing = (sum(getattr(each, f"{part}_seconds") for each in trials) for part in PARTS)
        print(
            f"A round took {total:.1f} s: computing {computing / total:.1%}, comparing {comparing / total:.1%}, "
            f"preparing {1 - (computing + comparing) / total:.1%}."
        )
        for trial in trials:
            if trial.wrong:
                failed += 1
                print(f"{trial.case.name:44}{outcome(trial)}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
