"""What a flow run's log says in Prefect's UI. Prefect's own lines are kept to warnings, in flows/server.py."""

import logging

from prefect.runtime import flow_run

from trainprint.core.text import printable

_RUN_LOGS = "prefect.flow_runs"
_ENGINE_COMPLAINT = "Engine execution exited with unexpected exception"


def log_outcome(exit_code: int, *lines: str | None) -> None:
    logger = logging.getLogger(f"{_RUN_LOGS}.trainprint")
    logger.setLevel(logging.INFO)
    text = "\n".join(printable(line) for line in lines if line)
    logger.log(logging.ERROR if exit_code else logging.INFO, text, extra={"flow_run_id": flow_run.id})


def spare_the_traceback() -> None:
    """Call this when a worker's flow is about to return. Prefect would log a failed state as its own crash."""
    logging.getLogger(_RUN_LOGS).addFilter(lambda record: record.msg != _ENGINE_COMPLAINT)
