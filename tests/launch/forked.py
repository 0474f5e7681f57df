"""A launcher for tests: real ranks on loopback, forked from one process that has loaded torch already."""

import multiprocessing
import os
import time
from pathlib import Path

from trainprint.core.job_dir import EXIT, JobDir, RankInfo

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "trainprint.training.loop", "trainprint.store.parquet", "pandas"])


class Forked:
    name = "fork"
    is_queued = False

    def __init__(self, settings, plan, changes, nodes=None):
        count, self._job_dir = settings.engine.ranks, JobDir(Path(plan.folder))
        self._seats = [
            RankInfo(rank, count, rank, count, nodes[rank] if nodes else settings.node) for rank in range(count)
        ]
        variables = dict(os.environ)
        self._ranks = [
            _CONTEXT.Process(target=_rank, args=(self._job_dir.folder, rank_info, variables))
            for rank_info in self._seats
        ]
        for rank in self._ranks:
            rank.start()

    def wait(self, seconds):
        time.sleep(0.02)
        for rank_info, rank in zip(self._seats, self._ranks, strict=True):
            if rank.exitcode is not None:
                self._job_dir.post_for(rank_info.rank, EXIT, {"code": rank.exitcode, "node": rank_info.node})

    def stop(self):
        for rank in self._ranks:
            rank.kill()
            rank.join()


def _rank(folder, rank_info, variables):
    from trainprint.training.child import main

    os.environ.clear()
    os.environ.update(variables)
    log = os.open(folder / f"rank-{rank_info.rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os._exit(main(folder, rank_info))
