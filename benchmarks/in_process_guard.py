"""The guard without its store, for campaigns and tests that run it thousands of times."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainprint.core.guard_plan import GuardPlan
from trainprint.core.guard_result import GuardResult
from trainprint.guarding.guard import Guard


@contextmanager
def guarded(*, has_optimizer: bool = True, folder: Any = None, **settings: Any) -> Iterator[GuardResult]:
    with tempfile.TemporaryDirectory() as scratch:
        guard = Guard(GuardPlan("guard", "node", folder=str(folder or scratch), **settings))
        guard.has_optimizer = has_optimizer
        guard.install()
        guard.step_begins()
        try:
            yield guard.reporter.result
        finally:
            guard.close()
