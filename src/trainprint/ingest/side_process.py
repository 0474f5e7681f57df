"""Starts one of trainprint's modules as a process beside a user's training."""

import os
import subprocess
import sys

from trainprint.core.guard_plan import GUARD_VARIABLE
from trainprint.core.plan import JOB_VARIABLE

# A scheduler sends SIGTERM to every process of a job, and this one must outlive the training.
_IGNORING_SIGNALS = 'trap "" HUP INT TERM; exec "$@"'


def start_side_process(module: str, *arguments: str) -> subprocess.Popen[bytes]:
    variables = {name: value for name, value in os.environ.items() if name not in (JOB_VARIABLE, GUARD_VARIABLE)}
    # The user's program may have found trainprint by adding to sys.path.
    variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in sys.path if path)
    return subprocess.Popen(
        ["/bin/sh", "-c", _IGNORING_SIGNALS, "trainprint", sys.executable, "-P", "-m", module, *arguments],
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    )
