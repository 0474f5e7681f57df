"""The campaign's process, as seen from the command, which never imports torch."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainprint.core.errors import EvidenceError
from trainprint.core.job_dir import JobDir
from trainprint.core.plan import Plan
from trainprint.core.settings import Settings
from trainprint.launch.launchers import environment
from trainprint.launch.processes import Launch

ORDER, REFUSAL, TRIALS = "order", "refusal", "trials.jsonl"
_LOG = "campaign.log"
_POLL_SECONDS = 0.3
_MAX_SILENCE_SECONDS = 900


@contextmanager
def campaign(models: Mapping[str, Settings], seed: int, faults: int, folder: Path) -> Iterator[Iterator[Any]]:
    """Start the campaign's process at once, and yield an iterator over its trials."""
    plan = Plan(str(folder), hash_seed=0, deterministic_algorithms=True, threads=1)
    plan.save()
    described = {name: settings.model_dump(mode="json") for name, settings in models.items()}
    JobDir(folder).post(ORDER, {"models": described, "seed": seed, "faults": faults})
    (folder / TRIALS).touch()
    command = [sys.executable, "-P", "-m", "trainprint.selftest.campaign", str(folder)]
    launch = Launch(command, folder, environment(plan, {}), log=_LOG, hold_stdin=True)
    try:
        yield _follow(launch, folder)
    finally:
        launch.stop()


def _follow(launch: Launch, folder: Path) -> Iterator[Any]:
    ending, rest, heard = None, "", time.monotonic()
    with (folder / TRIALS).open() as file:
        while ending is None:
            ending = launch.wait(_POLL_SECONDS)
            *lines, rest = (rest + file.read()).split("\n")
            yield from map(json.loads, lines)
            heard = time.monotonic() if lines else heard
            if time.monotonic() - heard > _MAX_SILENCE_SECONDS:
                raise EvidenceError(f"the campaign finished no training for {_MAX_SILENCE_SECONDS} s")
    if JobDir(folder).has(REFUSAL):
        raise EvidenceError(JobDir(folder).read(REFUSAL))
    if ending.error:
        log = (folder / _LOG).read_text(errors="replace")[-2000:]
        raise EvidenceError(f"the campaign {ending.error}. The end of its log:\n{log}")
