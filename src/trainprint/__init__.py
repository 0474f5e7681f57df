"""Does this machine, with this software, still train to the same bits? If not, where did it first go wrong?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainprint.core.errors import TrainprintError

if TYPE_CHECKING:
    from trainprint.calls import check, diff, runs, trace
    from trainprint.comparison.runs import compare
    from trainprint.digests.tensors import digest
    from trainprint.guarded import guard
    from trainprint.metrics.collector import MetricCollector
    from trainprint.recording import record

__version__ = "0.1.0"
__all__ = [
    "MetricCollector",
    "TrainprintError",
    "check",
    "compare",
    "diff",
    "digest",
    "guard",
    "record",
    "runs",
    "trace",
]

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "MetricCollector": "trainprint.metrics.collector",
    **dict.fromkeys(("check", "diff", "runs", "trace"), "trainprint.calls"),
    "compare": "trainprint.comparison.runs",
    "digest": "trainprint.digests.tensors",
    "guard": "trainprint.guarded",
    "record": "trainprint.recording",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainprint' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value
