"""Puts the guard into each process of a command, once that process has imported torch."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
from typing import Any

from trainprint.attach.imports import call_after_import
from trainprint.core.guard_plan import GUARD_VARIABLE, GuardPlan
from trainprint.core.guard_result import GuardReport, GuardResult
from trainprint.core.places import Device
from trainprint.core.progress import announce


def attach() -> None:
    call_after_import({"torch": _install_or_announce})


def _install_or_announce() -> None:
    folder = os.environ.get(GUARD_VARIABLE, "")
    if not os.path.isdir(folder):
        announce("the guard is off in this process. Start 'trainprint guard' on each node, inside srun or mpirun.")
        return
    try:
        _install(GuardPlan.load(folder))
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        announce(f"the guard is off in this process, and the job goes on. {why}")
        # Without a report, the job's other processes would give it a pass.
        with contextlib.suppress(OSError):
            GuardReport(GuardResult(turned_off=why), {}, Device()).save(folder, f"off-{os.getpid()}")


def _install(plan: GuardPlan) -> None:
    import torch

    from trainprint.guarding.guard import Guard

    # A script's `except Exception` does not catch SystemExit.
    guard = Guard(plan, stop_with=lambda reason: SystemExit(f"trainprint: {reason}"))
    initialise = torch.optim.Optimizer.__init__

    @functools.wraps(initialise)
    def see_optimizer(*args: Any, **kwargs: Any) -> None:
        initialise(*args, **kwargs)
        if not torch.compiler.is_compiling() and not guard.has_optimizer:
            guard.has_optimizer = True
            # A process that multiprocessing forked runs no atexit handlers.
            multiprocessing.util.Finalize(None, guard.close, exitpriority=0)
            guard.step_begins()

    torch.optim.Optimizer.__init__ = see_optimizer  # type: ignore[method-assign]
    guard.install()
    atexit.register(guard.close)
