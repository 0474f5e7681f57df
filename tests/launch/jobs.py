"""What the engines' tests share."""

import contextlib
from pathlib import Path

import psutil

from trainprint.core.plan import JOB_VARIABLE
from trainprint.store.store import Store

TROUBLED = ("orchestrator=none", "workload=troubled", "--config-dir", str(Path(__file__).parent / "conf"))


def recorded(cli, *words):
    result = cli("record", *words)
    assert result.code == 0, result.out + result.err
    return Store(cli.store).run(result.json["run"])


def processes_of_jobs_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if str(folder) in " ".join([process.environ().get(JOB_VARIABLE, ""), *process.cmdline()]):
                found.append(process)
    return found
