"""The state in which a flow run ends. Its name is the verdict, since Prefect's list of runs shows only that."""

from typing import Any

from prefect import State
from prefect.states import Completed, Failed

from trainprint.core.errors import TrainprintError, UsageError
from trainprint.core.verdict import Next, Verdict
from trainprint.jobs.results import JobResult
from trainprint.tasks.logs import log_outcome
from trainprint.verdicts.advice import ADVICE

REFUSED = "Refused"
"""The name for bad settings or input, which say nothing about the node."""
RECORDED, UNFINISHED = "Recorded", "Unfinished"
"""The names for a job that only records."""


def state_of_verdict(verdict: str, exit_code: int, message: str, *, is_drill: bool) -> State[Any]:
    name = f"{verdict.capitalize()} (drill)" if is_drill and exit_code else verdict.capitalize()
    return (Failed if exit_code else Completed)(name=name, message=message)


def state_of_job(result: JobResult) -> State[Any]:
    if result.check:
        return state_of_verdict(result.verdict, result.exit_code, result.message, is_drill=result.check.drill)
    if result.error:
        return state_of_error(result.error)
    return state_of_recording(result.exit_code, result.message)


def state_of_recording(exit_code: int, message: str) -> State[Any]:
    log_outcome(exit_code, message)
    return Failed(name=UNFINISHED, message=message) if exit_code else Completed(name=RECORDED, message=message)


def state_of_error(error: TrainprintError) -> State[Any]:
    name = _name_of(error)
    return Failed(name=name, message=f"{name.lower()}: {error}")


def log_error(error: TrainprintError) -> None:
    log_outcome(error.exit_code, f"{_name_of(error).upper()}: {error}", f"Next: {ADVICE[Next.RETRY]}")


def _name_of(error: TrainprintError) -> str:
    return REFUSED if isinstance(error, UsageError) else Verdict.INCONCLUSIVE.capitalize()
