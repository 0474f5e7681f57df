"""Puts the guard into each process of a command, once that process has imported torch."""

import atexit
import functools
import multiprocessing.util
import os
from typing import Any

from trainprint.attach.imports import call_after_import
from trainprint.core.guard_plan import GUARD_VARIABLE, GuardPlan
from trainprint.core.progress import announce


def attach() -> None:
    call_after_import({"torch": _install_or_announce})


def _install_or_announce() -> None:
    try:
        _install(GuardPlan.load(os.environ[GUARD_VARIABLE]))
    except FileNotFoundError:
        announce("the guard is off in this process. Start 'trainprint guard' on each node, inside srun or mpirun.")
    except Exception as error:
        announce(f"the guard is off in this process, and the job goes on. {type(error).__name__}: {error}")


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
