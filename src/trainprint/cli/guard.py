"""`guard`: runs a job with the guard inside it."""

import argparse
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainprint.cli.output import Commands, add_command, emit
from trainprint.cli.verdict_view import draw_check
from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.core.guard_plan import GUARD_VARIABLE, GuardPlan
from trainprint.core.node_names import local_node_name, require_node_name
from trainprint.core.progress import announce
from trainprint.core.text import quote

_SETTINGS: dict[str, Callable[[str], Any]] = {
    "guard.budget": float,
    "guard.every": int,
    "guard.on_fault": str,
    "name": str,
    "node": str,
}
# Schedulers warn a job with these, and the job may save a checkpoint.
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.5
_STDERR = 2


def register(commands: Commands) -> None:
    parser = add_command(commands, "guard", _guard, "Run a real job, and catch corruption inside it as it happens.")
    example = "guard.budget=0.01, guard.every=100 or guard.on_fault=stop"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"settings, such as {example}")
    parser.set_defaults(script=[])
    parser.epilog = "End with '-- python train.py ...' or '-- torchrun ...'."


def _guard(args: argparse.Namespace) -> int:
    from trainprint.attach.variables import attaching_variables
    from trainprint.store.store import Store
    from trainprint.tasks.guarding import GuardVerdicts

    plan = _read_plan(args.overrides, args.script)
    variables, turned_off = os.environ | attaching_variables(), None
    with tempfile.TemporaryDirectory(prefix="trainprint-guard-", ignore_cleanup_errors=True) as folder:
        plan = replace(plan, folder=folder, store=folder)
        try:
            (store := Store(args.store)).files.require_writable()
            (plan := replace(plan, store=store.location)).save()
            variables[GUARD_VARIABLE] = folder
        except (StoreError, UsageError) as error:
            announce(f"the guard is off, and the job goes on. {(turned_off := f'Its store cannot be used: {error}.')}")
        verdicts = GuardVerdicts(plan)
        code = _run_job(args.script, variables, verdicts.store_new_alarms, keeps_stdout=not args.json)
        check, fields = verdicts.conclude(turned_off)
    if code and check.verdict != "corrupt":
        # A scheduler must still learn that the job failed, and how.
        check = replace(check, exit_code=code, notes=[f"The job itself failed, with status {code}.", *check.notes])
    emit(args, check.to_json() | fields | {"job_exit_code": code}, partial(draw_check, check))
    return check.exit_code


def _read_plan(overrides: Sequence[str], command: list[str]) -> GuardPlan:
    if not command:
        raise UsageError("name the job after '--', as in: trainprint guard -- python train.py")
    values: dict[str, Any] = {}
    for key, _, text in (word.partition("=") for word in overrides):
        if key not in _SETTINGS:
            known = ", ".join(_SETTINGS)
            raise UsageError(f"guard has no setting {quote(key)}.{did_you_mean(key, _SETTINGS)} It has {known}.")
        try:
            values[key.removeprefix("guard.")] = _SETTINGS[key](text)
        except ValueError:
            kind = "whole number" if key == "guard.every" else "number, such as 0.01 for one percent"
            raise UsageError(f"{key} must be a {kind}, not {quote(text)}") from None
    name, node = values.pop("name", None) or "guard", require_node_name(values.pop("node", local_node_name()))
    return GuardPlan(name, node, command=command, **values)


def _run_job(command: list[str], variables: dict[str, str], watch: Callable[[], None], *, keeps_stdout: bool) -> int:
    """Run the job as the shell would, with this terminal and process group, and return its exit status."""
    try:
        job = subprocess.Popen(command, env=variables, stdout=None if keeps_stdout else _STDERR, close_fds=False)
    except OSError as error:
        raise UsageError(f"cannot start '{command[0]}': {error.strerror}") from error

    def forward(number: int, _: object) -> None:
        if number != signal.SIGINT or not _is_in_the_foreground():
            job.send_signal(number)

    with contextlib.ExitStack() as undo:
        for number in _FORWARDED:
            undo.callback(signal.signal, number, signal.signal(number, forward))
        try:
            while not _ends_soon(job):
                watch()
        except Exception as error:
            # Ending now would end the job's allocation.
            announce(f"the guard cannot store its verdicts before the job ends: {error!r}")
        code = job.wait()
    return code if code >= 0 else 128 - code


def _ends_soon(job: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(_POLL_SECONDS)
    return job.returncode is not None


def _is_in_the_foreground() -> bool:
    """There the terminal has sent Ctrl-C to the job too."""
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
