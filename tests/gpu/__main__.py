"""`make test-gpu`: runs the checks in this folder on the GPU, measures the ratios, and prints one table."""

import os
import platform
import signal
import sys
import time
from collections import Counter, defaultdict
from importlib import metadata
from pathlib import Path

import pytest
import torch

import trainprint

FOLDER = Path(__file__).parent
SECONDS_FOR_CHECKS, SECONDS_IN_ALL = 390, 460
WIDTH = 84


class Tally:
    """A pytest plug-in that counts the outcomes of each check's cases."""

    def __init__(self):
        self.outcomes, self.seconds, self.problems = defaultdict(dict), Counter(), {}

    def pytest_collection_finish(self, session):
        for item in session.items:
            self.outcomes[check_name(item.nodeid)][item.nodeid] = "not run"

    def pytest_runtest_logreport(self, report):
        name = check_name(report.nodeid)
        self.seconds[name] += report.duration
        if report.when == "call" or not report.passed:
            self.outcomes[name][report.nodeid] = report.outcome
        if not report.passed:
            why = report.longrepr[2] if report.skipped else str(getattr(report.longrepr, "reprcrash", report.longrepr))
            self.problems[report.nodeid.partition("::test_")[2]] = " ".join(why.split())[-300:]

    def rows(self):
        for name, cases in self.outcomes.items():
            counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(cases.values()).items())
            yield name, f"{counts} ({self.seconds[name]:.0f} s)"


def check_name(node_id):
    return node_id.partition("::test_")[2].partition("[")[0].replace("_", " ").capitalize()


def machine_rows():
    from trainprint.recorder.platform import PlatformReader

    fields = PlatformReader().read(torch.device("cuda", 0), [], ranks=1)
    triton = next((each.version for each in metadata.distributions() if "triton" in (each.name or "")), None)
    yield f"{torch.cuda.device_count()} x {fields['device_model']}", f"driver {fields['driver']}"
    yield ", ".join(f"{name} {fields[name]}" for name in ("torch", "cuda", "cudnn", "nccl")), f"Triton {triton}"
    yield f"trainprint {trainprint.__version__}", f"Python {platform.python_version()}"


def ratio_rows():
    from benchmarks.gpu import ratios

    try:
        yield from ratios(torch.device("cuda", 0))
    except (KeyboardInterrupt, Exception) as error:
        yield "The other ratios", f"not measured: {error!r}"[:200]


def main(pytest_arguments):
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here. 'make test' runs the same checks on the CPU.")
    began, tally, rows = time.monotonic(), Tally(), list(machine_rows())
    # When the time is up, the checks end as they would at Ctrl-C, and the table says which did not run.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(SECONDS_FOR_CHECKS)
    code = pytest.main([str(FOLDER), f"--confcutdir={FOLDER}", "-q", "--tb=short", *pytest_arguments], [tally])
    signal.alarm(max(1, round(SECONDS_IN_ALL - (time.monotonic() - began))))
    rows += [*tally.rows(), *ratio_rows()]
    signal.alarm(0)
    rows.append(("All in all", f"{'FAILED' if code else 'passed'} ({time.monotonic() - began:.0f} s)"))
    print(f"\n| {'make test-gpu':{WIDTH}} | result |\n|{'-' * (WIDTH + 2)}|--------|")
    for left, right in (*rows, *tally.problems.items()):
        print(f"| {left:{WIDTH}} | {right} |")
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
