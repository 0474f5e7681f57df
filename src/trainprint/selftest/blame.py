"""The blame campaign: no healthy change to a script may drain a node, and no hardware-like fault may pass."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from trainprint.core.errors import EvidenceError
from trainprint.core.verdict import Next, Verdict
from trainprint.selftest.blame_cases import BlameCase, Files, usual_project
from trainprint.store.records import Check
from trainprint.store.store import Store

RunScript = Callable[[Store, list[str]], Check]
"""Does `trainprint run -- COMMAND` on a store."""

_USUAL = BlameCase("", "usual")


def try_blame_cases(cases: Sequence[BlameCase], run: RunScript, folder: Path) -> Iterator[dict[str, Any]]:
    """Run each case on its own copy of a project that has a baseline, and yield its outcome."""
    project = folder / "project"

    def check_of(case: BlameCase, before: BlameCase) -> Check:
        _write(project, case.files)
        variables = {
            name: value.format(project=project) for name, value in {**before.variables, **case.variables}.items()
        }
        with patch.dict(os.environ, {"TZ": "UTC", **variables}):
            return run(Store(folder / "store"), [sys.executable, "-B", str(project / "train.py"), *case.arguments])

    for case in cases:
        before = case.before or _USUAL
        if not (saved := folder / "baselines" / before.name).exists():
            _write(project, usual_project())
            (project / "faults").mkdir()
            if (first := check_of(before, before)).verdict is not Verdict.BASELINED:
                raise EvidenceError(f"two clean trainings gave no baseline, but {first.verdict}: {first.reason}")
            saved.mkdir(parents=True)
            for name in ("project", "store"):
                shutil.move(folder / name, saved / name)
        shutil.copytree(saved, folder, symlinks=True, dirs_exist_ok=True)
        check = check_of(case, before)
        for name in ("project", "store"):
            shutil.rmtree(folder / name)
        outcome = {
            "verdict": check.verdict,
            "next": check.next,
            "right": _is_right(case, check),
            "reason": check.reason,
        }
        yield {"group": case.group, "case": case.name, "is_fault": case.is_fault, **outcome}


def score_blame(outcomes: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """A goal that nothing tested is not reached."""
    cases = list(outcomes)
    groups: dict[str, Counter[str]] = {}
    for case in cases:
        groups.setdefault(case["group"], Counter())[case["verdict"]] += 1
    healthy, faults = ([case for case in cases if case["is_fault"] == is_fault] for is_fault in (False, True))
    goals = {
        "no_healthy_change_drains": bool(healthy) and all(case["right"] for case in healthy),
        "no_fault_passes": bool(faults) and all(case["right"] for case in faults),
    }
    drained = [case for case in faults if case["next"] is Next.DRAIN]
    return {
        "goals": goals,
        "counts": {"healthy": len(healthy), "faults": len(faults), "faults_drained": len(drained)},
        "by": groups,
        "cases": cases,
        "exit_code": 0 if all(goals.values()) else 1,
    }


def _is_right(case: BlameCase, check: Check) -> bool:
    """A case that broke the script has shown nothing."""
    if check.verdict is Verdict.INCONCLUSIVE:
        return False
    if not case.is_fault:
        return check.verdict is not Verdict.CORRUPT and check.next is not Next.DRAIN
    is_called_harmless = "baseline promote" in check.reason and "hardware is not ruled out" not in check.reason
    return check.exit_code == 1 and not is_called_harmless


def _write(project: Path, contents: Files) -> None:
    for name, content in contents.items():
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(content, str) and content.startswith("-> "):
            path.symlink_to(content.removeprefix("-> "))
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
