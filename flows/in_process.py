"""Runs a function of this process as a Prefect flow run, and hands back what it returned or raised."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from prefect import State, flow

from trainprint.core.errors import TrainprintError
from trainprint.flows.outcomes import log_error, state_of_error

T = TypeVar("T")


def run_as_flow(
    name: str, run_name: str, shown: Mapping[str, Any], work: Callable[[], T], state_of: Callable[[T], State[Any]]
) -> T:
    """`shown` appears in the UI as the run's parameters."""
    # A flow hands back only its final state, so the result leaves through these.
    results: list[T] = []
    errors: list[TrainprintError] = []

    def body(**_: Any) -> State[Any]:
        try:
            results.append(work())
        except TrainprintError as error:
            errors.append(error)
            log_error(error)
            return state_of_error(error)
        return state_of(results[0])

    parameters = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in shown]
    body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    as_flow = flow(name=name, flow_run_name=lambda: run_name, persist_result=False, validate_parameters=False)
    state = as_flow(body)(**shown, return_state=True)
    if errors:
        raise errors[0]
    if not results:
        # This raises whatever crashed the flow.
        state.result()
    return results[0]
