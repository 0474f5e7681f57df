"""A launcher for tests. It starts real ranks on loopback with no torchrun, and can pretend that their hosts differ."""

import subprocess
import time
from pathlib import Path

from trainprint.core.job_dir import EXIT, JobDir, RankInfo
from trainprint.launch.launchers import environment
from trainprint.launch.rank_supervisor import child_command


class Forked:
    name = "fork"
    is_queued = False

    def __init__(self, settings, plan, changes, nodes=None):
        count, self._job_dir = settings.engine.ranks, JobDir(Path(plan.folder))
        self._processes = {}
        for rank in range(count):
            rank_info = RankInfo(rank, count, rank, count, nodes[rank] if nodes else settings.node)
            with (self._job_dir.folder / f"rank-{rank}.log").open("ab") as log:
                self._processes[rank_info] = subprocess.Popen(
                    child_command(self._job_dir.folder, rank_info),
                    env=environment(plan, changes),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                )

    def wait(self, seconds):
        time.sleep(0.02)
        for rank_info, process in self._processes.items():
            if process.poll() is not None:
                self._job_dir.post_for(rank_info.rank, EXIT, {"code": process.returncode, "node": rank_info.node})

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.communicate()
