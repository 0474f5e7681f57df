"""Records the second side of a diff, under the settings of the first."""

import json
from collections.abc import Mapping

from trainprint.core.errors import UsageError
from trainprint.core.settings import Settings
from trainprint.diffing.side import Side
from trainprint.launch.execution import Execution
from trainprint.launch.replays import train_and_store
from trainprint.store.records import Run
from trainprint.store.store import Store

_OF_ANY_JOB = ("seed", "determinism", "threads", "steps")
_OF_A_WORKLOAD = ("size", "action", "precision", "epochs", "batch_size", "init_from")


def inherited_overrides(run: Run, given: Mapping[str, str], *, is_script: bool) -> list[str]:
    """Return the overrides that make the other side the same job, apart from the settings that the user gives."""
    stored = run.settings or {}
    if is_script:
        values = {name: stored.get(name) for name in (*_OF_ANY_JOB, "first_step")}
    elif (workload := stored.get("workload")) and given.get("workload", workload["name"]) == workload["name"]:
        values = {name: stored.get(name) for name in (*_OF_ANY_JOB, *_OF_A_WORKLOAD)}
        values |= {f"data.{name}": value for name, value in stored["data"].items()}
        # Another size brings its own options.
        options = {} if "size" in given else workload["options"]
        values |= {"workload": workload["name"], **{f"workload.{name}": value for name, value in options.items()}}
    else:
        values = {}
    if given.keys() & {"steps", "epochs"}:
        values |= {"steps": None, "epochs": None}
    return [_override(name, value) for name, value in values.items() if value is not None and name not in given]


def record_side(store: Store, settings: Settings) -> Side:
    if settings.duration or settings.device == "all":
        raise UsageError("diff compares one training on one device, and takes neither duration nor device=all")
    store.files.require_writable()
    with Execution(settings, sketches={"rung": "native", "noise": 0.0}) as execution:
        side = Side(store, train_and_store(execution, "training", data_from=store, into=store), is_fresh=True)
    if settings.calibrate and side.run.complete:
        side.calibrate()
    return side


def _override(name: str, value: object) -> str:
    is_group = name in ("workload", "precision")
    return f"{name}={value if is_group else json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
