"""The settings of fleets, schedules and alerts, which are separate from a job's own settings."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainprint.core.durations import seconds_in
from trainprint.core.errors import UsageError
from trainprint.core.settings import Section, Settings

JOB_DEFAULTS = ("check.max_slowdown=0.10",)
"""Overrides that fleets and schedules start from."""


def duration(text: str) -> timedelta:
    if not (seconds := seconds_in(text, max_days=3650)):
        raise ValueError("it is not a time such as 90s, 30m, 24h or 7d, of up to ten years")
    return timedelta(seconds=seconds)


def _checked_duration(text: str) -> str:
    duration(text)
    return text


Duration = Annotated[str, BeforeValidator(str), AfterValidator(_checked_duration)]


class FleetSettings(Section):
    max_age: Duration = Field("24h", description="An older run is stale. Such as 90m, 24h or 7d.")
    deadline: Duration = Field("30m", description="How long the nodes have to report; reruns get the same time again.")


class ScheduleSettings(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    cron: Annotated[str, Field(max_length=200)] | None = None
    interval: Duration | None = None
    timezone: str = "UTC"
    fleet: bool = False
    grace: Duration = "1h"
    """How late a verdict may be before the schedule counts as silent."""
    overrides: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("a schedule needs either schedule.cron or schedule.interval")
        if self.interval and duration(self.interval) < timedelta(seconds=10):
            raise ValueError("schedule.interval must be 10s or more")
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"'{self.timezone[:80]}' is not a time zone such as UTC or Europe/Paris") from None
        return self


def require_fit_for_a_fleet(jobs: Sequence[tuple[list[str], Settings]], overrides: Sequence[str]) -> None:
    if any(override.startswith("node=") for override in overrides):
        raise UsageError(
            "a fleet takes no node=, since each node is named by its worker. To choose nodes, use --nodes."
        )
    first = jobs[0][1]
    for _, job in jobs:
        if (job.baseline, job.check, job.expectations) != (first.baseline, first.check, first.expectations):
            raise UsageError("a fleet is judged once, so baseline.*, check.* and expectations cannot be swept")
        if job.dry_run or job.duration or job.checkpoint.dir:
            raise UsageError("a fleet takes no dry_run, duration or checkpoint.dir. Use 'trainprint run' on one node.")
        if job.device == "all" and job.engine.ranks > 1:
            raise UsageError("device=all runs each GPU on its own, so it takes no engine.ranks")


def split_off(overrides: Sequence[str], section: str) -> tuple[dict[str, str | None], list[str]]:
    """Separate the overrides of one section, as a dict, from all the others."""
    own: dict[str, str | None] = {}
    others = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if equals and key.startswith(f"{section}."):
            own[key.removeprefix(f"{section}.")] = None if value == "null" else value.strip("'\"")
        else:
            others.append(override)
    return own, others
