"""Reads a schedule from conf/schedule/, or from the same folder in the user's --config-dir."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.validation import validated
from trainprint.fleet.options import ScheduleSettings
from trainprint.flows.config_dir import check_config_dir, read_config_file


def read_schedule(name: str, changes: Mapping[str, object], config_dir: Path | None) -> ScheduleSettings:
    folders = [Path(str(files("trainprint.conf"))), *([check_config_dir(config_dir)] if config_dir else [])]
    known = {path.stem: path for folder in folders for path in sorted((folder / "schedule").glob("*.yaml"))}
    has_own_times = bool(changes.get("cron") or changes.get("interval"))
    if name not in known and not has_own_times:
        raise UsageError(
            f"there is no schedule '{name}'.{did_you_mean(name, known)} The known ones are: {', '.join(known)}. "
            "schedule.cron or schedule.interval makes a new one."
        )
    values = read_config_file(known[name]) if name in known else {}
    if has_own_times:
        values |= {"cron": None, "interval": None}
    return validated(ScheduleSettings, "schedule", {"name": name, **values, **changes})
