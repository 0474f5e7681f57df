"""Watches the ranks of a job, whichever launcher started them, and says which one failed."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from trainprint.core.job_dir import ANSWER, CAUSE, EXIT, LOST_CONTACT, ROLL_CALL, STOP, JobDir
from trainprint.launch.processes import Ending, describe_exit
from trainprint.recorder.spool import read_summaries

LAUNCHER_LOG = "launcher.log"
_ROLL_CALL_SECONDS = 5
_MAX_NAMED = 8


class Launcher(Protocol):
    """Runs a job's processes, such as a supervisor for each rank."""

    name: str

    @property
    def is_queued(self) -> bool:
        """Whether the job is waiting for a scheduler. That time does not count as a hang."""

    def wait(self, seconds: float) -> Ending | None:
        """Wait up to `seconds` for the job to end. Return None if it is still running."""

    def stop(self) -> None:
        """End every process. Afterwards, all that the ranks wrote is in the job's folder."""


class Ranks:
    def __init__(self, launcher: Launcher, folder: Path, count: int, nodes: Sequence[str] = ()) -> None:
        """`nodes` has each rank's node, where that is known before the ranks say so. One that is cut off never does."""
        self.name, self._nodes = launcher.name, dict(enumerate(nodes))
        self.failed_nodes: list[str] = []
        """The nodes of the ranks that were named as the ones that failed."""
        self._launcher, self._job_dir, self._count = launcher, JobDir(folder), count

    @property
    def is_queued(self) -> bool:
        return self._launcher.is_queued

    def wait(self, seconds: float) -> Ending | None:
        ending = self._launcher.wait(seconds)
        exits = self._job_dir.by_rank(EXIT)
        failed = {rank: report for rank, report in exits.items() if report["code"] not in (0, None)}
        nodes = {rank: report["node"] for rank, report in exits.items()}
        if failed:
            rank = min(failed, key=lambda rank: failed[rank]["code"] == LOST_CONTACT)
            if (code := failed[rank]["code"]) == LOST_CONTACT:
                # A connection has two ends, so this points to no node.
                how = f"lost contact with the others: {self._job_dir.by_rank(CAUSE).get(rank, 'see its log')}"
                return Ending("crashed", f"failed: {self._named([rank], nodes)} {how}")
            return Ending("crashed", f"failed: {self._blamed([rank], nodes)} {describe_exit(code)}")
        if len(exits) == self._count and all(report["code"] == 0 for report in exits.values()):
            return Ending("exited")
        if ending is None:
            return None
        lost = [rank for rank in range(self._count) if rank not in exits]
        lost = lost or [rank for rank, report in exits.items() if report["code"] is None]
        how = f"{self.name} {ending.error or 'ended'}"
        return Ending("crashed", f"failed: {how}, and {self._blamed(lost, nodes)} did not finish")

    def find_hung(self) -> str:
        """Name the ranks that do not answer a roll call or, if all answer, those that the others wait for."""
        self._job_dir.post(ROLL_CALL)
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while True:
            answers, exits = self._job_dir.by_rank(ANSWER), self._job_dir.by_rank(EXIT)
            silent = [rank for rank in range(self._count) if rank not in answers and rank not in exits]
            if not silent or time.monotonic() > deadline:
                break
            if self._launcher.wait(0.1):
                time.sleep(0.1)
        nodes = {rank: answer["node"] for rank, answer in answers.items()}
        if silent:
            return f"{self._blamed(silent, nodes)} hung, and gave no answer"
        least = min((answer["progress"] for answer in answers.values()), default=0)
        behind = [rank for rank, answer in answers.items() if answer["progress"] == least]
        if len(behind) == self._count > 1 or not behind:
            return "all ranks were stuck at the same point, so check the network and the devices"
        return f"{self._blamed(behind, nodes)} hung"

    def stop(self) -> None:
        self._job_dir.post(STOP)
        self._launcher.stop()

    def _with_known(self, nodes: Mapping[int, Any]) -> dict[int, str]:
        recorded = {summary.rank: summary.host for summary, _ in read_summaries(self._job_dir.folder)}
        return self._nodes | recorded | dict(nodes)

    def _blamed(self, ranks: list[int], nodes: Mapping[int, Any]) -> str:
        nodes = self._with_known(nodes)
        self.failed_nodes = list(dict.fromkeys(nodes[rank] for rank in ranks if rank in nodes))
        return self._named(ranks, nodes)

    def _named(self, ranks: list[int], nodes: Mapping[int, Any]) -> str:
        nodes = self._with_known(nodes)
        names = [f"rank {rank} on {nodes[rank]}" if rank in nodes else f"rank {rank}" for rank in ranks[:_MAX_NAMED]]
        return ", ".join(names) + (f" and {len(ranks) - len(names)} more" if len(ranks) > len(names) else "")
