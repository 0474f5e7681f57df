"""A step of a chain: a Prefect task inside a flow, and a plain call with `orchestrator=none`."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_STARTED: Counter[str] = Counter()


def in_flow() -> bool:
    """Say whether a Prefect flow is running, without importing Prefect, which takes over a second."""
    context = sys.modules.get("prefect.context")
    return context is not None and context.FlowRunContext.get() is not None


def task(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not in_flow():
            return function(*args, **kwargs)
        from prefect.runtime import flow_run

        _STARTED[flow_run.id] += 1
        result: R = _as_prefect_task(function)(*args, **kwargs)
        return result

    return call


def tasks_started(flow_run_id: str) -> int:
    return _STARTED[flow_run_id]


@functools.cache
def _as_prefect_task(function: Callable[..., Any]) -> Any:
    import prefect
    from prefect.cache_policies import NO_CACHE

    # A cached training would be compared with itself.
    name = function.__name__.replace("_", "-")
    return prefect.task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(function)
