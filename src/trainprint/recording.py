"""`trainprint.record`: a trace of the user's own training loop."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from trainprint.core.errors import StoreError, UsageError, did_you_mean
from trainprint.core.node_names import local_node_name, require_node_name
from trainprint.core.plan import KINDS, Plan
from trainprint.core.platform import Platform
from trainprint.core.progress import announce
from trainprint.core.signals import signals_deferred
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.ingest.publisher import Publisher
from trainprint.ingest.storing import add_recorded, store_or_keep
from trainprint.recorder import interruptions
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.sources import Sources
from trainprint.recorder.spool import Spool
from trainprint.store.records import Run, new_id
from trainprint.store.snapshots import drop_snapshots
from trainprint.store.store import Store

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None
# The user's own SIGTERM handler may have a checkpoint to save, so it waits no longer than this for a snapshot.
_SNAPSHOT_PATIENCE_SECONDS = 5


def record(
    model: Models,
    optimizer: Optimizers = None,
    *,
    name: str = "loop",
    store: str | os.PathLike[str] | None = None,
    node: str | None = None,
    every: int = 1,
    kinds: Iterable[str] | None = None,
    check_frequency: int = 20,
    first_step: int = 1,
) -> "Recording":
    """Record the training inside a `with` block, and store it as a run. This imposes nothing and changes no bit.

    Call `step(loss)` after each optimizer step. `every` records only each Nth step and the last state, `kinds` only
    those kinds, and `first_step` numbers the steps of a resumed training. With several ranks, each stores its own run.
    """
    models, optimizers = listed_training(model, optimizer)
    for setting, value in {"every": every, "check_frequency": check_frequency, "first_step": first_step}.items():
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"{setting} must be a whole number from 1, not {value!r}")
    chosen = None if kinds is None else sorted({kinds} if isinstance(kinds, str) else set(kinds))
    for kind in chosen or ():
        if kind not in KINDS:
            raise UsageError(f"there is no kind '{kind}'.{did_you_mean(kind, KINDS)} The kinds: {', '.join(KINDS)}.")
    if chosen in ([], ["rng"]):
        raise UsageError("kinds needs at least one kind of tensor")
    node = require_node_name(node or local_node_name())
    plan = Plan("", chosen or list(KINDS), every=every, check_frequency=check_frequency, first_step=first_step)
    return Recording(models, optimizers, Store(store), plan, str(name), node, chosen)


def listed_training(model: Models, optimizer: Optimizers) -> tuple[list[tuple[str | None, nn.Module]], list[Optimizer]]:
    """Check the user's arguments, and return the models, each with its label if it has one, and the optimizers."""
    if isinstance(model, Mapping):
        models: list[tuple[str | None, Any]] = list(model.items())
    else:
        models = [(None, each) for each in (model if isinstance(model, list | tuple) else [model])]
    optimizers: list[Any]
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
    if not models or not all(isinstance(each, nn.Module) for _, each in models):
        raise UsageError("model must be a torch.nn.Module, or a list or dict of them")
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError("optimizer must be a torch optimizer, a list of them, or None")
    return models, optimizers


class Recording:
    """What `trainprint.record` returns."""

    def __init__(
        self,
        models: list[tuple[str | None, nn.Module]],
        optimizers: list[Optimizer],
        store: Store,
        plan: Plan,
        name: str,
        node: str,
        kinds: list[str] | None,
    ) -> None:
        self._models, self._optimizers, self._store, self._plan = models, optimizers, store, plan
        self._name, self._node, self._kinds = name, node, kinds
        self._id, self._started = new_id(), datetime.now(UTC)
        self._recorder: Recorder | None = None
        self._interruption: str | None = None

    @property
    def run_id(self) -> str:
        """The store has snapshots of the run after some seconds, and the run itself once the block has ended."""
        return self._id

    def step(self, loss: Any = None) -> None:
        """End a step. `loss` is a tensor or a number, or a list or dict of them."""
        recorder = self._recorder
        if recorder is None or recorder.closed:
            raise UsageError("step() belongs inside 'with trainprint.record(...) as recorder:'")
        if not self._hooks.active:
            self._hooks.notice_training_in_fork()
            return
        for model in recorder.models.known:
            recorder.use_model(model)
        if recorder.summary.last_step < self._plan.first_step:
            # The block itself may have set the threads or turned determinism on.
            self._publisher.describe(self._store.location, self._draft().to_json())
        interruptions.wrap_handlers()
        recorder.end_step(loss)

    def __enter__(self) -> Self:
        if self._recorder is not None:
            raise UsageError("a recording is one run: call trainprint.record again")
        self._store.files.require_writable()
        self._folder = Path(tempfile.mkdtemp(prefix="trainprint-"))
        self._process_id = os.getpid()
        self._sources = Sources(str(self._folder))
        platform = PlatformReader(sources=self._sources)
        platform.see_optimizers(self._optimizers)
        self._recorder = recorder = Recorder(self._plan, Spool(self._folder), platform)
        recorder.summary.local_ranks = 1
        for label, model in self._models:
            recorder.models.adopt(model, label)
        recorder.optimizers = self._optimizers
        for optimizer in self._optimizers:
            recorder.watches.optimizers.see_optimizer(optimizer)
        self._hooks = Hooks(recorder)
        self._publisher = Publisher(self._folder)
        self._publisher.describe(self._store.location, self._draft().to_json())
        self._hooks.install()
        self._sources.start()
        interruptions.listen(self._on_signal)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._hooks.remove()
        self._sources.stop()
        if os.getpid() != self._process_id:
            # The run belongs to the process that this one was forked from.
            return
        interruptions.stop_listening(self._on_signal)
        with signals_deferred():
            try:
                self._close(f"the loop raised {kind.__name__}: {error}"[:2000] if kind else None)
            finally:
                self._store_run(self._draft())

    def _close(self, failure: str | None) -> None:
        recorder = self._recorder
        assert recorder is not None
        if not recorder.started:
            recorder.start(())
        if why := self._interruption or failure:
            recorder.close("incomplete", why)
        elif recorder.summary.last_step < self._plan.first_step:
            recorder.close("incomplete", "step() was never called")
        else:
            for model in recorder.models.known:
                model.trained = True
            recorder.add_final_state(recorder.models.known)
            recorder.close("complete")

    def _on_signal(self, number: signal.Signals, is_fatal: bool) -> None:
        """Make the run incomplete, even if the loop goes on: nothing shows whether it then ends early."""
        self._interruption = f"the loop was interrupted by {number.name}"
        if is_fatal:
            # The signal may have come in the middle of the recorder's work, so only what is in the spool is used.
            interruptions.stop_listening(self._on_signal)
            with signals_deferred():
                try:
                    self._store_run(replace(self._draft(), status="incomplete", error=self._interruption))
                except StoreError as error:
                    announce(str(error))
        elif number == signal.SIGTERM:
            # The user's handler may end the process without leaving the `with` block.
            self._publisher.publish_now(_SNAPSHOT_PATIENCE_SECONDS)

    def _store_run(self, draft: Run) -> None:
        try:
            store_or_keep(self._store, partial(add_recorded, self._folder, draft))
        finally:
            self._publisher.stop()
            shutil.rmtree(self._folder, ignore_errors=True)
        drop_snapshots(self._store.files, self._id)

    def _draft(self) -> Run:
        plan = self._plan
        workload = WorkloadSpec.describe(
            {"script": self._name},
            determinism="strict" if torch.are_deterministic_algorithms_enabled() else "off",
            threads=torch.get_num_threads(),
            ranks=1,
            first_step=plan.first_step,
            check_frequency=plan.check_frequency,
            every=plan.every,
            kinds=self._kinds,
        )
        platform = Platform(arguments=sys.argv[1:])
        return Run(self._id, self._name, self._node, self._started, "complete", workload, platform)
