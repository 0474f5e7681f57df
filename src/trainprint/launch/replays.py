"""Runs a stored run's job again, outside any flow."""

from collections.abc import Mapping
from typing import Any

from trainprint.core.engine_settings import for_replay
from trainprint.core.plan import NUMERIC_VARIABLES
from trainprint.core.progress import progress_bar
from trainprint.core.settings import Settings
from trainprint.datasets.checks import checked_data
from trainprint.launch.execution import Execution
from trainprint.store.records import Run
from trainprint.store.store import Store


def why_not_replayable(store: Store, run: Run) -> str | None:
    """Return the end of a sentence about the run, or None if trainprint may run its job."""
    if run.settings is None:
        return "was recorded inside its own loop"
    if run.workload.is_probe:
        return "is a run of the probe, which draws fresh problems each time and saves a script of any that fails"
    if store.files.exists(f"imported/{run.run}") and not _is_built_in(run.settings):
        return "was imported, and trainprint runs no code that an archive names"
    return None


def replay_settings(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    # A replay is not judged, and an expectation's condition is code that an archive could bring.
    unjudged = {"expectations": {}, "calibrate": False, "engine": for_replay(stored.get("engine", {}))}
    return Settings.model_validate({**stored, **unjudged, **changes})


def replay_execution(
    run: Run, settings: Settings, *, operators: dict[str, Any] | None = None, sketches: dict[str, Any] | None = None
) -> Execution:
    return Execution(
        settings,
        rerun_of=run.run,
        remedies=run.workload.get("remedies") or (),
        operators=operators,
        sketches=sketches,
        variables={name: run.platform[name] for name in NUMERIC_VARIABLES if name in run.platform},
        show_output=False,
    )


def train_and_store(execution: Execution, label: str, *, data_from: Store, into: Store) -> Run:
    data = checked_data(execution.settings, data_from)
    with progress_bar(label) as progress:
        execution.train(data, progress)
    return execution.store(into)


def _is_built_in(settings: dict[str, Any]) -> bool:
    target = (settings["workload"] or {}).get("target", "")
    launches_nothing = not settings.get("script") and settings.get("engine", {}).get("name") in ("single", "ddp", "ps")
    return launches_nothing and target.startswith("trainprint.workloads.") and not settings.get("config_dir")
