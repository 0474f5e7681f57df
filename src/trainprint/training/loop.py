"""The one training loop. Workloads supply model, data and loss; precisions and engines plug into it."""

import hashlib
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch

from trainprint.core.errors import UsageError
from trainprint.core.plan import Plan
from trainprint.core.settings import Settings
from trainprint.metrics.sampling import is_sample_step
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.sink import Sink
from trainprint.recorder.sources import Sources
from trainprint.training import checkpoints
from trainprint.training.memory import require_fit
from trainprint.training.parallelism import Parallelism
from trainprint.training.precision import build_precision
from trainprint.training.scores import RunningScores
from trainprint.workloads.base import Batch, Workload
from trainprint.workloads.portable import permutation


class Training:
    """One rank's training or inference. What cannot work is refused when this is built, before the first step."""

    def __init__(
        self, settings: Settings, workload: Workload, prepared: pa.Table | None, parallelism: Parallelism
    ) -> None:
        assert settings.batch_size is not None
        self.settings, self.workload, self.parallelism = settings, workload, parallelism
        self.batch_size = settings.batch_size
        self.is_training = settings.action == "train"
        self.device = parallelism.connect(settings.device)
        self.dataset = workload.build_dataset(prepared, settings.seed)
        self.samples = self.dataset.train if self.is_training else self.dataset.evaluation or self.dataset.train
        # Inference leaves no sample out; training drops the last partial batch.
        rounding = 0 if self.is_training or workload.communicates else self.batch_size - 1
        self.steps_per_epoch = (len(self.samples) + rounding) // self.batch_size
        if self.steps_per_epoch == 0:
            raise UsageError(
                f"the training set has {len(self.samples)} samples, fewer than batch_size={self.batch_size}: "
                "no step could be taken. Lower batch_size."
            )
        require_fit(
            workload,
            self.dataset,
            device=self.device,
            batch_size=self.batch_size // parallelism.trainers,
            training=self.is_training,
            processes=parallelism.rank_info.local_ranks,
            is_half=settings.precision in ("bf16", "fp16", "fp8"),
        )
        self.precision = build_precision(settings.precision, self.device)
        model = workload.build_model(self.dataset)
        workload.initialize(model, settings.seed)
        if settings.init_from:
            checkpoints.load_weights(settings.init_from, model)
        self.model = self.precision.prepare(model.to(self.device)).train(self.is_training)
        self.optimizer = parallelism.build_optimizer(workload, self.model) if self.is_training else None
        self.forward = parallelism.wrap(self.model) if self.is_training else self.model
        # Seed again: how many random numbers building a model draws depends on the version of its library.
        torch.manual_seed(settings.seed + parallelism.rank_info.rank)
        self.scores = RunningScores()
        self._order: tuple[int, torch.Tensor] | None = None
        self._logit_means: list[float] = []
        self.first_step = self._resume() + 1 if settings.resume else 1
        limits = [settings.steps, settings.epochs and settings.epochs * self.steps_per_epoch]
        self.last_step = self.first_step if settings.dry_run else min(limit for limit in limits if limit)
        if self.last_step < self.first_step:
            raise UsageError(f"{settings.resume} is at step {self.first_step - 1} already: raise steps or epochs")

    def build_recorder(
        self, plan: Plan, sink: Sink, platform: dict[str, Any], sources: Sources | None = None
    ) -> Recorder:
        if source := self.settings.resume or self.settings.init_from:
            with source.open("rb") as file:
                platform = platform | {"checkpoint": hashlib.file_digest(file, "sha256").hexdigest()[:16]}
        plan = replace(plan, first_step=self.first_step, last_step=self.last_step)
        reader = PlatformReader(lambda: self.precision.platform() | platform, sources, has_users_loop=False)
        recorder = Recorder(plan, sink, reader)
        recorder.summary.host = self.parallelism.rank_info.node
        recorder.summary.metrics["dataset"] = self.dataset.name
        recorder.models.adopt(self.model)
        recorder.optimizers = [self.optimizer] if self.optimizer else []
        return recorder

    def run(self, recorder: Recorder, hooks: Hooks) -> None:
        is_server = self.parallelism.is_server
        # A server calls no module, and records the gradients that it is sent itself.
        hooks.active = not is_server
        recorder.start([torch.empty(0, device=self.device)])
        for step in range(self.first_step, self.last_step + 1):
            recorder.use_model(recorder.models.known[0])
            if is_server:
                self.parallelism.after_optimizer_step(step, recorder)
                recorder.end_step()
            else:
                self._take_step(step, recorder)
                if step % self.steps_per_epoch == 0 or step == self.last_step:
                    # A dry run's steps are compared with a whole run's, which does not evaluate here.
                    hooks.active = not self.settings.dry_run
                    recorder.summary.epochs.append(self._end_epoch(step))
            self._save_if_due(step)

    def _take_step(self, step: int, recorder: Recorder) -> None:
        positions = self.positions(step)
        # The last batch may have no sample for this rank. The rank then runs sample 0, which counts in no score.
        batch = self.samples.take(positions if len(positions) else torch.arange(1))
        recorder.clock.restart()
        batch = batch.to(self.device)
        output, loss = self.step(batch)
        if self.optimizer:
            self.parallelism.after_optimizer_step(step, recorder)
            self.optimizer.zero_grad()
        recorder.end_step(loss if len(positions) else None)
        if len(positions):
            logits, settings = self.workload.logits(output), self.settings
            self.scores.add(loss, logits, batch.target)
            is_due = is_sample_step(step, settings.warmup, settings.check_frequency)
            if is_due or (step == self.last_step and not self._logit_means):
                self._logit_means.append(logits[0].float().mean().item())
                recorder.summary.metrics["first_logits_mean"] = sum(self._logit_means) / len(self._logit_means)
        if step == self.first_step:
            self.precision.verify()

    def positions(self, step: int) -> torch.Tensor:
        """Return the positions in the data set of this rank's samples for a step."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            count, shuffled = len(self.samples), self.dataset.shuffle and self.is_training
            self._order = epoch, permutation(count, self.settings.seed, epoch) if shuffled else torch.arange(count)
        return self.parallelism.share(self._order[1][place * self.batch_size : (place + 1) * self.batch_size])

    def step(self, batch: Batch) -> tuple[Any, torch.Tensor]:
        precision = self.precision
        with precision.scope(), nullcontext() if self.is_training else torch.no_grad():
            with precision.autocast():
                output = self.forward(**batch.inputs)
                loss = self.workload.loss(output, batch)
            if self.optimizer:
                precision.scaler.scale(loss).backward()
                precision.scaler.step(self.optimizer)
                precision.scaler.update()
        return output, loss.detach()

    def _end_epoch(self, step: int) -> dict[str, Any]:
        figures = self.scores.compute(self.workload, self.parallelism, "train" if self.is_training else "eval")
        if step % self.steps_per_epoch == 0:
            self.scores = RunningScores()
        if self.is_training and self.dataset.evaluation is not None:
            figures |= self._evaluate().compute(self.workload, self.parallelism, "eval")
        return {"epoch": (step - 1) // self.steps_per_epoch + 1, "step": step, **figures}

    def _evaluate(self) -> RunningScores:
        samples, scores = self.dataset.evaluation, RunningScores()
        assert samples is not None
        self.model.eval()
        with self.precision.scope(), torch.no_grad(), self.precision.autocast():
            for positions in torch.arange(len(samples)).split(self.batch_size):
                if len(share := self.parallelism.share(positions)):
                    batch = samples.take(share).to(self.device)
                    output = self.model(**batch.inputs)
                    scores.add(self.workload.loss(output, batch), self.workload.logits(output), batch.target)
        self.model.train()
        return scores

    def _save_if_due(self, step: int) -> None:
        folder, every = self.settings.checkpoint.dir, self.settings.checkpoint.every
        if not (folder and self.optimizer and (step == self.last_step or (every and step % every == 0))):
            return
        extra, engine, ranks = {"tally": vars(self.scores)}, self._engine(), []
        if engine:
            own = checkpoints.rank_state(self.device, extra, self.parallelism.own_state(self.model, self.optimizer))
            ranks = self.parallelism.gather(own, with_servers=True)
        if self.parallelism.rank_info.rank == 0:
            checkpoints.save_checkpoint(
                folder / f"step-{step:06}.pt",
                model=self.model,
                optimizer=self.optimizer,
                scaler=self.precision.scaler,
                step=step,
                extra=extra,
                engine=engine,
                ranks=ranks,
            )

    def _resume(self) -> int:
        assert self.settings.resume and self.optimizer
        if self.parallelism.needs_warmup_backward:
            self.step(self.samples.take(self.positions(1)).to(self.device))
            self.optimizer.zero_grad()
        step, extra = checkpoints.resume(
            self.settings.resume,
            model=self.model,
            optimizer=self.optimizer,
            scaler=self.precision.scaler,
            engine=self._engine(),
            rank=self.parallelism.rank_info.rank,
        )
        self.scores = RunningScores(**extra["tally"])
        self.parallelism.restore(extra)
        return step

    def _engine(self) -> dict[str, Any] | None:
        """Return the engine settings that a resumed training must share with the saved one, or None for one rank."""
        engine = self.settings.engine
        return engine.identity() | {"ranks": engine.ranks} if engine.ranks > 1 else None
