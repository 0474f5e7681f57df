"""What many tests share."""

import contextlib
import io
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from trainprint.cli.main import main

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "trainprint"]
# The encoder, small enough that starting its process is most of a run.
SMALL = (
    "orchestrator=none",
    "steps=4",
    "batch_size=8",
    "workload.hidden_size=16",
    "workload.intermediate_size=32",
    "workload.num_attention_heads=2",
)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    """The real command line on one store, in this process, so that the slow libraries load once."""

    def __init__(self, store):
        self.store = store

    def text(self, *words) -> Result:
        words = [str(word) for word in words]
        split = words.index("--") if "--" in words else len(words)
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main([*words[:split], "--store", str(self.store), *words[split:]])
        return Result(code, out.getvalue(), err.getvalue())

    def __call__(self, *words) -> Result:
        """With --json."""
        split = words.index("--") if "--" in words else len(words)
        return self.text(*words[:split], "--json", *words[split:])

    def copy_to(self, folder) -> "Cli":
        shutil.copytree(self.store, folder)
        return Cli(folder)


def program(name, *other_places) -> str:
    """Skips the test where the program is absent, except where TRAINPRINT_TEST_EVERYTHING is set, as CI does."""
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, other_places)))
    if found is None:
        (pytest.fail if os.environ.get("TRAINPRINT_TEST_EVERYTHING") else pytest.skip)(f"{name} is not installed")
    return found


def is_alive(pid) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
