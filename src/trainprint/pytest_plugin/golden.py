"""Holds a test's training to a golden file: by its bits on the same platform, and by `diff` on another."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import pytest

from trainprint.core.diff_result import Diff
from trainprint.core.platform import FieldKind, field_kind
from trainprint.pytest_plugin.function_call import command_to_call
from trainprint.store.records import Run
from trainprint.store.references import opened_run
from trainprint.store.store import Store

Training = Callable[[], object] | Sequence[str | os.PathLike[str]]
_HOW_TO_UPDATE = "If the change is meant, run pytest with --trainprint-update, and commit the file."
_MAX_NAME_LENGTH = 100


class Golden:
    """What the `trainprint_golden` fixture gives. It works in other processes, to leave the test's own as it is."""

    def __init__(
        self, folder: Path, test_name: str, scratch: Path, *, updates: bool, on_written: Callable[[Path], None]
    ) -> None:
        self._folder, self._test_name, self._scratch = folder, test_name, scratch
        self._store = Store(scratch / "store")
        self._updates, self._on_written = updates, on_written
        self._used: set[Path] = set()

    def __call__(self, training: Training, *, name: str | None = None, **settings: Any) -> Diff | None:
        """Return the diff against the golden file, or None if the file was written.

        `training` is a command as a list of words, or a function at the top level of a module. `settings` are
        overrides, such as `steps=5`. `name` tells several trainings of one test apart.
        """
        __tracebackhide__ = True
        path = self._folder / _file_name(self._test_name if name is None else f"{self._test_name}.{name}")
        if path in self._used:
            _fail("This test checks more than one training. Give each its own name=.")
        self._used.add(path)
        job = [*(f"{key}={json.dumps(value)}" for key, value in settings.items()), "--", *self._command(training)]
        if path.exists() and not self._updates:
            return self._compare(path, job)
        if os.environ.get("CI") and not self._updates:
            _fail(f"The golden file {path} is missing, and none is written in CI. Run this test, and commit the file.")
        self._write(path, job)
        return None

    def _command(self, training: Training) -> list[str]:
        if callable(training):
            try:
                return command_to_call(training, self._scratch / f"call-{len(self._used)}.pickle")
            except ValueError as error:
                _fail(str(error))
        if isinstance(training, str | os.PathLike) or not training:
            _fail("The training must be a function, or a command as a list, such as [sys.executable, 'train.py'].")
        return [str(word) for word in training]

    def _compare(self, path: Path, job: list[str]) -> Diff:
        answer = self._trainprint("diff", str(path), *job)
        diff = Diff.from_json({each.name: answer[each.name] for each in fields(Diff)})
        with opened_run(self._store, path) as (_, golden):
            problem = _problem(diff, golden, self._store.run(diff.runs[1]))
        if problem:
            _fail("\n".join([problem, *diff.notes, f"Golden file: {path}", f"Report: {diff.report}", _HOW_TO_UPDATE]))
        return diff

    def _write(self, path: Path, job: list[str]) -> None:
        run = self._store.run(self._trainprint("record", "orchestrator=none", "calibrate=true", *job)["run"])
        if why := run.unfit_as_baseline:
            _fail(f"The training cannot be a golden file: {run.error or why}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._trainprint("export", run.run, "--output", str(path))
        self._on_written(path)

    def _trainprint(self, command: str, *words: str) -> dict[str, Any]:
        """What the training prints goes to stderr, which pytest shows if the test fails."""
        options = ["--json", "--store", self._store.location]
        arguments = [sys.executable, "-P", "-m", "trainprint", command, *options, *words]
        ended = subprocess.run(arguments, stdout=subprocess.PIPE, text=True)
        answer: dict[str, Any] = json.loads(ended.stdout or "{}")
        if ended.returncode and "result" not in answer:
            _fail(f"trainprint {command} failed: {answer.get('error') or f'exit code {ended.returncode}'}")
        return answer


def _problem(diff: Diff, golden: Run, run: Run) -> str | None:
    if diff.exit_code:
        return f"{diff.result}: {diff.reason}"
    if golden.last_step != run.last_step:
        return f"The golden file holds {golden.last_step} steps, and the training took {run.last_step}."
    # The test's own code and data are what is being tested, so they make no other platform.
    is_same_platform = all(field_kind(name) is FieldKind.DATA for name in golden.platform.changes_to(run.platform))
    if diff.result == "rounding" and is_same_platform:
        return f"The bits have changed on the golden file's own platform, by rounding only. {diff.reason}"
    return None


def _file_name(name: str) -> str:
    """A name that had to be changed gets a hash, so that two parameters of a test never share a file."""
    safe = re.sub(r"[^\w.\[\]=+-]", "_", name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return f"{safe}.zip" if safe == name else f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}.zip"


def _fail(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)
