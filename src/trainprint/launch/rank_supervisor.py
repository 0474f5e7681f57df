"""What a launcher starts for each rank: `python -m trainprint.launch.rank_supervisor FOLDER LAUNCHER`.

It runs the rank with a log of its own, posts how it ended, and ends it when the job is over. So a crash looks the same
under every launcher, and none of them ends the other ranks before the parent has seen which was first.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from trainprint.core.job_dir import EXIT, LAYOUT, JobDir, Layout, RankInfo
from trainprint.core.node_names import local_node_name
from trainprint.core.plan import JOB_VARIABLE
from trainprint.core.rank_variables import RANK_VARIABLES

_POLL_SECONDS = 0.2
_KILL_SECONDS = 30


def supervise(folder: Path, rank: int, local_rank: int, local_ranks: int) -> bool:
    """Run one rank to its end, and post its exit status. Return False if it had to be stopped."""
    job_dir = JobDir(folder)
    layout = Layout(**job_dir.read(LAYOUT))
    rank_info = _rank_info(layout, layout.first_rank + rank, local_rank, local_ranks)
    variables = {**os.environ, **layout.variables, JOB_VARIABLE: str(folder)}
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    with (folder / f"rank-{rank_info.rank}.log").open("ab") as log:
        child = subprocess.Popen(
            child_command(folder, rank_info),
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    code = None
    try:
        while code is None and not (signals or job_dir.is_stopped() or _is_orphaned(layout)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = child.wait(_POLL_SECONDS)
    finally:
        child.kill()
        # A hung driver can keep a killed process for ever.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_KILL_SECONDS)
    # A launcher that stops a job signals the rank as well as its supervisor.
    code = None if signals else code
    with contextlib.suppress(OSError):
        job_dir.post_for(rank_info.rank, EXIT, {"code": code, "node": rank_info.node})
    return code is not None


def child_command(folder: Path, rank_info: RankInfo | None = None) -> list[str]:
    """Return the command of a training process. That process exits when its standard input is closed."""
    command = [sys.executable, "-P", "-m", "trainprint.training.child", str(folder)]
    return [*command, json.dumps(asdict(rank_info))] if rank_info else command


def supervisor_command(folder: Path, launcher: str) -> list[str]:
    return [sys.executable, "-P", "-m", "trainprint.launch.rank_supervisor", str(folder), launcher]


def _rank_info(layout: Layout, rank: int, local_rank: int, local_ranks: int) -> RankInfo:
    if hosts := layout.hosts:
        local_rank, local_ranks = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    # A command on a login node knows only the host name, also where that host is one of the job's nodes.
    is_named = socket.gethostname() == layout.host != layout.node
    node = layout.node if is_named else local_node_name()
    return RankInfo(rank, layout.ranks, local_rank, local_ranks, node, layout.rendezvous)


def _is_orphaned(layout: Layout) -> bool:
    if layout.parent is None or socket.gethostname() != layout.host:
        return False
    try:
        os.kill(layout.parent, 0)
    except OSError:
        return True
    return False


if __name__ == "__main__":
    names = RANK_VARIABLES.get(sys.argv[2])
    position = [int(os.environ[name]) for name in names] if names else [0, 0, 1]
    sys.exit(0 if supervise(Path(sys.argv[1]), *position) else 1)
