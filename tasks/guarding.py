"""Turns the reports of a guarded job into verdicts, while the job runs and at its end.

`trainprint.guard` runs this as a process, so that no store can hold up the training:
`python -m trainprint.tasks.guarding FOLDER [final]`.
"""

import fcntl
import json
import sys
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from trainprint.core.errors import StoreError
from trainprint.core.guard_plan import GuardPlan
from trainprint.core.guard_result import Alarm, GuardReport, GuardResult
from trainprint.core.places import Device, DeviceFault
from trainprint.core.platform import Platform
from trainprint.core.progress import announce
from trainprint.core.rank_variables import RANK_VARIABLES, local_positions
from trainprint.core.verdict import Next, Verdict
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.ingest.storing import store_or_keep
from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.tasks.checking import store_check
from trainprint.verdicts.causes import name_some
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.guarded import reproducer_of
from trainprint.verdicts.judge import judge
from trainprint.verdicts.notes import STAYS_OPEN
from trainprint.verdicts.policy import Policy

_REPRODUCER_FILES = ("inputs.pt", "outputs.pt", "reproduce.py")


class GuardVerdicts:
    """A file in the job's folder marks each alarm that has been stored."""

    def __init__(self, plan: GuardPlan) -> None:
        self._plan, self._folder, self._store = plan, Path(plan.folder), Store(plan.store)

    def store_new_alarms(self) -> None:
        reports = self._reports()
        alarms = [(name, report, alarm) for name, report in reports.items() for alarm in report.result.alarms]
        for name, report, alarm in sorted(alarms, key=lambda each: each[2].place.step):
            if not (marker := self._marker(alarm)).exists():
                run = self._run(replace(report.result, alarms=[alarm]), [report])
                marker.write_text(json.dumps(self._add(run, self._folder / f"{name}-{alarm.verdict}")))

    def conclude(self, turned_off: str | None = None) -> tuple[Check, dict[str, Any]]:
        """Return the verdict on the whole job, and what its JSON holds beside a usual verdict's fields."""
        self.store_new_alarms()
        reports = list(self._reports().values())
        results = [GuardResult(turned_off=turned_off), *(each.result for each in reports)]
        result = GuardResult.merged([*results, GuardResult(turned_off=_describe_silent_ranks(reports))])
        run, alarm = self._run(result, reports), result.alarm
        if alarm:
            stored = json.loads(self._marker(alarm).read_text())
        else:
            # A job that was not checked says nothing about its node.
            stored = self._add(run, None) if result.has_checked else {"run": None}
        run = replace(run, run=stored["run"] or run.run)
        # The job's folder stands in for a store that may be away.
        store = self._store if stored["run"] else Store(self._folder)
        check = _judge(store, run)
        check = replace(check, run=stored["run"], check=stored.get("check", check.check), report=stored.get("report"))
        if problem := stored.get("problem"):
            check = replace(check, notes=[*(note for note in check.notes if note != STAYS_OPEN), problem])
            check = check if check.exit_code else replace(check, exit_code=3, next=Next.RETRY)
        return check, {
            "operator": asdict(alarm.operator) if alarm and alarm.operator else None,
            "reproducer": reproducer_of(store, run),
            "last_clean_step": alarm.last_clean_step if alarm else result.last_clean_step,
            "faults": result.faults,
            "coverage": result.coverage.describe(),
            "overhead": result.overhead,
        }

    def _reports(self) -> dict[str, GuardReport]:
        paths = sorted(self._folder.glob(f"*{GuardReport.SUFFIX}"))
        return {path.stem: GuardReport.from_json(json.loads(path.read_text())) for path in paths}

    def _marker(self, alarm: Alarm) -> Path:
        """Each faulty rank gets a verdict of its own. What all ranks see, such as a NaN, gets one."""
        is_own = alarm.verdict is Verdict.CORRUPT and not alarm.suspects
        return self._folder / f"{alarm.verdict}-{alarm.place.rank if is_own else 'all'}.stored"

    def _run(self, result: GuardResult, reports: list[GuardReport]) -> Run:
        plan, alarm, fault = self._plan, result.alarm, None
        devices = {alarm.device} if alarm else {each.device for each in reports}
        device = devices.pop() if len(devices) == 1 else Device()
        if alarm and alarm.verdict is Verdict.CORRUPT:
            is_shared = bool(alarm.suspects)
            device = Device() if is_shared else device
            fault = DeviceFault(alarm.reason, alarm.suspects, device, is_shared, alarm.place)
        return Run(
            new_id(),
            plan.name,
            plan.node,
            datetime.fromtimestamp(plan.started, UTC),
            "complete",
            WorkloadSpec(script=plan.name, guarded=True),
            Platform(reports[0].platform if reports else {}, arguments=plan.command),
            last_step=max(result.coverage.steps, alarm.place.step if alarm else 0),
            device=device,
            device_fault=fault,
            guard=result,
        )

    def _add(self, run: Run, reproducer: Path | None) -> dict[str, str | None]:
        """Store the run and its verdict, and return where they went."""
        try:
            store_or_keep(self._store, partial(_add_run, run, reproducer))
            check = store_check(self._store, judged := _judge(self._store, run))
        except StoreError as error:
            announce(problem := f"The guard's verdict could not be stored: {error}")
            return {"run": None, "problem": problem}
        problem = next((note for note in check.notes if note not in judged.notes), "")
        return {"run": run.run, "check": check.check, "report": check.report, "problem": problem}


def _describe_silent_ranks(reports: list[GuardReport]) -> str | None:
    """A rank whose guard never started leaves no report, so only the launcher's count shows that it is missing."""
    # A launcher that started the guard itself has given each of its ranks a guard and a verdict of its own.
    for launcher in sorted(RANK_VARIABLES.keys() - local_positions().keys()):
        positions = [report.positions[launcher] for report in reports if launcher in report.positions]
        count = max((count for _, count in positions), default=0)
        if silent := sorted(set(range(count)) - {rank for rank, _ in positions}):
            return (
                f"It saw no training in {len(silent):,} of the {count:,} ranks on this node "
                f"(local rank {name_some(list(map(str, silent)))}). It does not start in a Python with -I, -E or -S."
            )
    return None


def _judge(store: Store, run: Run) -> Check:
    check = judge(store, Attempt(run), Policy())
    assert check is not None
    return check


def _add_run(run: Run, reproducer: Path | None, store: Store) -> Run:
    for path in (reproducer / name for name in _REPRODUCER_FILES) if reproducer else ():
        if path.exists():
            store.files.create(f"logs/{run.run}/{path.name}", path)
    store.add_run(run)
    return run


def _main(folder: str, is_final: bool) -> None:
    verdicts = GuardVerdicts(GuardPlan.load(folder))
    with Path(folder, "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_final:
            check, fields = verdicts.conclude()
            print(json.dumps(check.to_json() | fields))
        else:
            verdicts.store_new_alarms()


if __name__ == "__main__":
    _main(sys.argv[1], is_final=sys.argv[2:] == ["final"])
