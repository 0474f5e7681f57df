"""Applies, lists and removes schedules, which are Prefect deployments."""

import hashlib
import itertools
import json
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from croniter import croniter
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort

from trainprint import __version__
from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.progress import announce
from trainprint.fleet.options import FleetSettings, ScheduleSettings, duration
from trainprint.flows import alerts, pools
from trainprint.flows.forms import JobForm
from trainprint.flows.scheduled import check_fleet, check_machine
from trainprint.report import addresses

_TAG = "trainprint-schedule"
_TIMES_SAMPLED = 400
_TO_THE_PAGES = f" See [the state of every node]({addresses.fleet()})."


def timetable(schedule: ScheduleSettings) -> tuple[CronSchedule | IntervalSchedule, timedelta]:
    """Return the schedule in Prefect's form, and the longest wait between two of its runs."""
    if schedule.interval:
        midnight = datetime(2020, 1, 1, tzinfo=ZoneInfo(schedule.timezone))
        gap = duration(schedule.interval)
        return IntervalSchedule(interval=gap, anchor_date=midnight, timezone=schedule.timezone), gap
    try:
        cron = CronSchedule(cron=schedule.cron or "", timezone=schedule.timezone)
        # Also sample it hourly, or 400 times of "every minute on weekdays" would never reach the weekend's pause.
        fields = cron.cron.split()
        variants = [cron.cron, *([" ".join(["0", *fields[1:]])] if len(fields) == 5 else [])]
        gaps = []
        for variant in variants:
            times = croniter(variant, datetime(2020, 1, 1, tzinfo=UTC))
            sample = [times.get_next(datetime) for _ in range(_TIMES_SAMPLED)]
            gaps.append(max(later - earlier for earlier, later in itertools.pairwise(sample)))
    except ValueError as error:
        raise UsageError(f"schedule.cron='{schedule.cron}' is not a cron time such as '0 3 * * *'.") from error
    longest = gaps[-1] if gaps[-1] > timedelta(hours=1) else gaps[0]
    # The night on which the clocks go back is an hour longer.
    return cron, longest if schedule.timezone == "UTC" else longest + timedelta(hours=1)


def apply(
    schedule: ScheduleSettings, job: JobForm, fleet: FleetSettings, nodes: str | None, node: str, *, turn_on: bool
) -> str:
    """Deploy a schedule for a fleet's `nodes` or for one `node`. Return "created", "updated" or "unchanged".

    Without `turn_on`, a schedule that somebody turned off in the UI stays off.
    """
    times, gap = timetable(schedule)
    patience = gap + duration(schedule.grace) + (2 * duration(fleet.deadline) if schedule.fleet else timedelta())
    flow = check_fleet if schedule.fleet else check_machine
    where = {"fleet": fleet.model_dump(), "nodes": nodes or ""} if schedule.fleet else {"node": node}
    parameters = {"job": job.model_dump(mode="json"), **where}
    form = job.with_choices(flow.parameters.model_dump_for_openapi())
    wanted = json.dumps([__version__, schedule.model_dump(), parameters, form], sort_keys=True)
    version = hashlib.sha256(wanted.encode()).hexdigest()[:12]
    with pools.client() as api:
        old = _deployments(api).get(schedule.name)
        is_paused, is_active = False, True
        if old and not turn_on:
            is_paused, is_active = old.paused, not old.schedules or any(each.active for each in old.schedules)
        is_same = (
            old is not None
            # Somebody may have edited it in the UI.
            and (old.version, old.parameters, old.paused) == (version, parameters, is_paused)
            and [(each.active, _format_times(each.schedule)) for each in old.schedules]
            == [(is_active, _format_times(times))]
        )
        if old and ("fleet" in old.parameters) != schedule.fleet:
            api.delete_deployment(old.id)
        if not is_same:
            pools.deploy(
                api,
                flow,
                schedule.name,
                pools.CONTROL_POOL if schedule.fleet else pools.NODE_POOL,
                work_queue_name=None if schedule.fleet else pools.queue_of(node),
                schedules=[DeploymentScheduleCreate(schedule=times, active=is_active)],
                parameters=parameters,
                version=version,
                paused=is_paused,
                parameter_openapi_schema=form,
                tags=[_TAG],
                description=(flow.description or "").partition("\n")[0] + _TO_THE_PAGES,
            )
        alerts.watch_for_silence(api, schedule.name, patience)
    if is_paused or not is_active:
        announce(f"the schedule '{schedule.name}' was turned off in the UI, and stays off until it is turned on there")
    if old is None:
        return "created"
    return "unchanged" if is_same else "updated"


def listing() -> list[dict[str, Any]]:
    with pools.client() as api:
        return [
            {
                "name": name,
                "when": "; ".join(_format_times(each.schedule) for each in found.schedules),
                "on": found.parameters.get("node") or found.parameters.get("nodes") or "the fleet",
                "paused": found.paused or not any(each.active for each in found.schedules),
                "next": _next_run(api, found),
                "job": found.parameters.get("job"),
            }
            for name, found in sorted(_deployments(api).items())
        ]


def remove(name: str) -> None:
    with pools.client() as api:
        known = _deployments(api)
        if name not in known:
            raise UsageError(f"no schedule '{name}' is on the server.{did_you_mean(name, known)}")
        alerts.stop_watching(api, name)
        api.delete_deployment(known[name].id)


def _deployments(api: SyncPrefectClient) -> dict[str, DeploymentResponse]:
    ours = DeploymentFilter.model_validate({"tags": {"all_": [_TAG]}})
    found: list[DeploymentResponse] = []
    while page := api.read_deployments(deployment_filter=ours, offset=len(found), limit=pools.PAGE):
        found += page
    return {deployment.name: deployment for deployment in found}


def _next_run(api: SyncPrefectClient, deployment: DeploymentResponse) -> str | None:
    waiting = {"deployment_id": {"any_": [deployment.id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    runs = api.read_flow_runs(
        flow_run_filter=FlowRunFilter.model_validate(waiting), sort=FlowRunSort.EXPECTED_START_TIME_ASC, limit=1
    )
    return next((run.expected_start_time.isoformat() for run in runs if run.expected_start_time), None)


def _format_times(times: Any) -> str:
    if isinstance(times, CronSchedule):
        return f"{times.cron} ({times.timezone})"
    return f"every {times.interval}" if isinstance(times, IntervalSchedule) else str(times)
