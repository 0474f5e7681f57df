"""The diff campaign: no harmless change may fail, and every bug must be caught, most where they were planted."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trainprint.core.errors import EvidenceError
from trainprint.selftest.diff_cases import Reference, Trial, command_of

METHODS = {
    "diff": "trainprint diff",
    "loss_curve": "the loss curve, within 1%",
    "allclose": "torch.allclose on gradients",
    "assert_close": "the same, at assert_close's tolerances",
}
_JOBS_AT_ONCE = 2
_SHARE_TO_PLACE = 0.9
# As (rtol, atol): torch.allclose's defaults, and torch.testing.assert_close's for each dtype.
_ALLCLOSE = (1e-5, 1e-8)
_ASSERT_CLOSE = {"fp32": (1.3e-6, 1e-5), "bf16": (1.6e-2, 1e-5)}


def try_trials(trials: Sequence[Trial], folder: Path) -> Iterator[dict[str, Any]]:
    """Calibrate each reference, diff each trial against its own through the command line, and yield the outcomes."""
    shutil.copy(Path(__file__).with_name("diff_script.py"), folder / "train.py")
    pool = ThreadPoolExecutor(_JOBS_AT_ONCE)
    try:
        references = list(dict.fromkeys(trial.reference for trial in trials))
        runs = dict(zip(references, pool.map(lambda each: _calibrate(each, folder), references), strict=True))
        yield from pool.map(lambda n, trial: _try(n, trial, runs[trial.reference], folder), itertools.count(), trials)
    finally:
        pool.shutdown(cancel_futures=True)


def score_diffs(outcomes: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """A goal that nothing tested is not reached."""
    cases = list(outcomes)
    harmless, bugs = ([case for case in cases if case["is_bug"] == is_bug] for is_bug in (False, True))
    placed = sum(case["is_placed"] for case in bugs)
    goals = {
        "every_harmless_change_passes": bool(harmless) and all(case["right"] for case in harmless),
        "every_bug_caught": bool(bugs) and all(case["right"] for case in bugs),
        "most_bugs_placed": bool(bugs) and placed >= _SHARE_TO_PLACE * len(bugs),
    }
    groups: dict[str, Counter[str]] = {}
    for case in cases:
        groups.setdefault(case["change"], Counter())[case["result"]] += 1
    methods = {
        method: {
            "caught": sum(case["alarms"][method] for case in bugs),
            "false_alarms": sum(case["alarms"][method] for case in harmless),
        }
        for method in METHODS
    }
    return {
        "goals": goals,
        "counts": {"harmless": len(harmless), "bugs": len(bugs), "placed": placed},
        "methods": methods,
        "by": groups,
        "cases": cases,
        "exit_code": 0 if all(goals.values()) else 1,
    }


def _calibrate(reference: Reference, folder: Path) -> str:
    command = command_of(reference, _output_of(reference), [])
    recorded = _trainprint(folder, "record", "orchestrator=none", "calibrate=true", "--", *command)
    if recorded["exit_code"]:
        raise EvidenceError(f"the unchanged {reference.model} could not be calibrated: {recorded['error']}")
    return str(recorded["run"])


def _try(number: int, trial: Trial, against: str, folder: Path) -> dict[str, Any]:
    reference, change, output = trial.reference, trial.change, f"trial-{number}.npz"
    command = command_of(reference, output, [change.name, *filter(None, [trial.beside])])
    diff = _trainprint(folder, "diff", against, "--", *command)
    if "result" not in diff or not (folder / output).exists():
        raise EvidenceError(f"'{change.description}' could not be tried: {diff.get('error') or diff['reason']}")
    first = diff["first"] or {"kind": "", "module": ""}
    is_bf16 = reference.precision == "bf16" or change.name == "other_precision"
    alarms = _rivals_alarms(folder / _output_of(reference), folder / output, "bf16" if is_bf16 else "fp32")
    return {
        "change": change.description,
        "beside": trial.beside,
        "is_bug": change.place is not None,
        **vars(reference),
        **{name: diff[name] for name in ("result", "reason", "first", "resolution")},
        "right": diff["exit_code"] == (1 if change.place else 0),
        "is_placed": bool(change.place and re.fullmatch(change.place, f"{first['kind']} {first['module']}")),
        "alarms": {"diff": diff["exit_code"] == 1, **alarms},
    }


def _rivals_alarms(reference: Path, trial: Path, precision: str) -> dict[str, bool]:
    """The gradients are those of the first and the last layer, at every step. NumPy's allclose has torch's formula."""
    with np.load(reference) as expected, np.load(trial) as actual:
        gradients = actual["gradients"], expected["gradients"]
        return {
            "loss_curve": not np.allclose(actual["losses"], expected["losses"], 0.01, 0),
            "allclose": not np.allclose(*gradients, *_ALLCLOSE),
            "assert_close": not np.allclose(*gradients, *_ASSERT_CLOSE[precision]),
        }


def _output_of(reference: Reference) -> str:
    return f"{reference.model}-{reference.precision}-{reference.seed}.npz"


def _trainprint(folder: Path, command: str, *words: str) -> dict[str, Any]:
    arguments = [sys.executable, "-P", "-m", "trainprint", command, "--json", "--store", "store", *words]
    ended = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    if not ended.stdout:
        raise EvidenceError(f"'trainprint {command}' gave no answer: {ended.stderr[-2000:]}")
    document: dict[str, Any] = json.loads(ended.stdout)
    return document
