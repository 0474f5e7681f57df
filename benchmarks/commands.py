"""Runs the real command line."""

import json
import os
import subprocess
import sys
from typing import Any

COMMAND = [sys.executable, "-m", "trainprint"]


def trainprint(*words: str, store: str, **variables: str) -> dict[str, Any]:
    command = [*COMMAND, *words, "baseline.missing=create", "--json", "--store", store]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    document: dict[str, Any] = json.loads(done.stdout)
    if "error" in document and "run" not in document:
        sys.exit(done.stderr)
    return document
