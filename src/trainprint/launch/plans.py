"""Turns a job's settings into the plan that its training processes follow."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainprint.core.experiment import Experiment
from trainprint.core.plan import KINDS, Plan
from trainprint.core.settings import Settings

_STRICT = ("seed", "hash_seed", "deterministic_algorithms")


def make_plan(
    settings: Settings,
    folder: Path,
    *,
    is_rerun: bool,
    remedies: Collection[str],
    operators: dict[str, Any] | None,
    first_run_started: float | None = None,
    sketches: dict[str, Any] | None = None,
    measured_steps: list[int] | None = None,
    experiment: Experiment | None = None,
) -> Plan:
    imposed = {*remedies, *(_STRICT if settings.determinism == "strict" else ())}
    if settings.workload:
        imposed.add("seed")
    single_thread = "single_thread" in imposed
    return Plan(
        folder=str(folder),
        kinds=list(settings.kinds or KINDS),
        every=settings.every,
        check_frequency=settings.check_frequency,
        first_step=settings.first_step,
        last_step=settings.first_step if settings.dry_run else settings.steps,
        seed=settings.seed if "seed" in imposed else None,
        hash_seed=0 if "hash_seed" in imposed else None,
        deterministic_algorithms="deterministic_algorithms" in imposed,
        threads=1 if single_thread else settings.threads,
        pin_threads=single_thread,
        fault=_fault(settings, is_rerun),
        operators=operators,
        first_run_started=first_run_started,
        sketches=sketches,
        measured_steps=measured_steps,
        experiment=experiment,
    )


def _fault(settings: Settings, is_rerun: bool) -> dict[str, Any] | None:
    fault = settings.fault
    if fault.step is None or fault.node not in (None, settings.node):
        return None
    # A script's first gradient is often a bias of a few elements, in which one bit would not raise the alarm.
    is_anywhere = settings.workload is None and fault.tensor is None and fault.index == 0
    planned = fault.model_dump() | {"prefers_large_tensor": is_anywhere}
    if not is_rerun or fault.recurrence == "persistent":
        return planned
    return planned | {"bit": fault.bit ^ 1} if fault.recurrence == "intermittent" else None
