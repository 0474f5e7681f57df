"""One of the two runs of a diff. It reads what is stored of the run, and replays the run for the rest."""

import re
import shlex
import tempfile
from contextlib import suppress
from typing import Any

from trainprint.comparison.runs import compare_runs
from trainprint.core.errors import EvidenceError, StoreError, UsageError
from trainprint.core.ladder import Rung, coarsest
from trainprint.core.memory import host_memory
from trainprint.core.platform import FieldKind, field_kind
from trainprint.core.progress import announce
from trainprint.diffing.noise import FP64_NOISE, fp64_noise, native_noise, native_noise_size
from trainprint.launch.replays import replay_execution, replay_settings, train_and_store, why_not_replayable
from trainprint.store import sketches as stored
from trainprint.store.records import Run
from trainprint.store.sketches import Noise, Sketches
from trainprint.store.store import Store
from trainprint.store.traces import StoredTrace

# Adam holds a weight, its gradient and two moments.
_FP64_BYTES_PER_WEIGHT = 4 * 8
_EXCEPTION = re.compile(r"\b\w+(?:Error|Exception): \S.{0,300}")


class Side:
    """With `is_fresh`, this process has just made the run, so a replay is known to be the same training."""

    def __init__(self, store: Store, run: Run, *, is_fresh: bool = False, may_replay: bool = True) -> None:
        self.store, self.run = store, run
        self._is_verified, self._may_replay = is_fresh, may_replay
        self._sketches: dict[Rung, Sketches] = {}
        self._noise: dict[Rung, Noise] = {}

    def calibrate(self) -> None:
        """Store all that a diff needs of this side."""
        self.sketches("native")
        if (wide := self.sketches("fp64")).failure:
            stored.write_sketches(self.store, self.run.run, "fp64", wide)
        else:
            self.noise("fp64")
        self.noise("native")

    @property
    def precision(self) -> str:
        """The coarsest precision that the training asks for. Inside compiled code, only the fp64 rung sees autocast."""
        seen = [self.sketches(rung).precision for rung in ("native", "fp64")]
        return coarsest(*seen, self.run.workload.get("precision") or "fp64")

    def sketches(self, rung: Rung) -> Sketches:
        if rung not in self._sketches:
            found = stored.read_sketches(self.store, self.run.run, rung)
            self._sketches[rung] = found or (self._replay_natively() if rung == "native" else self._replay_in_fp64())
            # A failure may be this machine's, so only a calibration stores it.
            if found is None and not self._sketches[rung].failure:
                with suppress(StoreError):
                    stored.write_sketches(self.store, self.run.run, rung, self._sketches[rung])
        return self._sketches[rung]

    def has_noise(self, rung: Rung) -> bool:
        if rung not in self._noise and (found := stored.read_noise(self.store, self.run.run, rung)) is not None:
            self._noise[rung] = found
        return rung in self._noise

    def noise(self, rung: Rung) -> Noise:
        if not self.has_noise(rung):
            self._noise[rung] = self._measure_noise(rung)
            with suppress(StoreError):
                stored.write_noise(self.store, self.run.run, rung, self._noise[rung])
        return self._noise[rung]

    def _measure_noise(self, rung: Rung) -> Noise:
        plain, first_step = self.sketches(rung), self.run.first_step
        self._verify()
        size = FP64_NOISE if rung == "fp64" else native_noise_size(self.precision)
        try:
            if rung == "fp64":
                return fp64_noise(plain, self._replay_altered(rung, size), first_step)
            plus, minus = (self._replay_altered(rung, each) for each in (size, -size))
            return native_noise(plain, plus, minus, self.precision, first_step)
        except EvidenceError as error:
            raise EvidenceError(f"Run {self.run.run} cannot be calibrated: {error}.") from error

    def _verify(self) -> None:
        if not self._is_verified:
            self._replay_natively()

    def _replay_natively(self) -> Sketches:
        run = self.run
        with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
            scratch = Store(folder)
            again = self._replay(scratch, "native", 0.0)
            if not again.complete:
                raise self._not_replayable(f"its replay failed: {_failure_of(scratch, again)}")
            changes = run.platform.changes_to(again.platform)
            if changed := [name for name in changes if field_kind(name) is FieldKind.DATA]:
                raise self._not_replayable(f"its code or data are no longer as recorded ({', '.join(changed[:3])})")
            comparison = compare_runs(StoredTrace(self.store, run), StoredTrace(scratch, again))
            if not comparison.equal:
                where = f"at {comparison.divergence.describe()}" if comparison.divergence else "in its length"
                raise self._not_replayable(f"it no longer replays to the same bits: the replay differs {where}")
            self._is_verified = True
            return self._sketches_of(scratch, again)

    def _replay_in_fp64(self) -> Sketches:
        weights = [each for key, each in self.sketches("native").rows.items() if key.kind == "weight"]
        needed = sum(each.rows * each.columns for each in weights) * _FP64_BYTES_PER_WEIGHT
        # An accelerator's memory is not known here. Running out of it fails quickly, and harms nothing else.
        if not self.run.device.is_accelerator and needed > (capacity := host_memory()):
            sizes = f"about {needed / 2**30:.1f} GiB in fp64, and there are {capacity / 2**30:.1f} GiB"
            return Sketches(failure=f"the model is too large for this memory: it needs {sizes}")
        self._verify()
        try:
            return self._replay_altered("fp64", 0.0)
        except EvidenceError as error:
            return Sketches(failure=str(error))

    def _replay_altered(self, rung: Rung, noise: float) -> Sketches:
        with tempfile.TemporaryDirectory(prefix="trainprint-") as folder:
            again = self._replay(scratch := Store(folder), rung, noise)
            # What a script does after its last step, such as an export, may fail in fp64 and matter to nobody.
            if again.last_step < self.run.last_step and not (again.complete and noise and again.last_step):
                raise EvidenceError(_failure_of(scratch, again))
            return self._sketches_of(scratch, again)

    def _replay(self, scratch: Store, rung: Rung, noise: float) -> Run:
        run, is_altered = self.run, rung == "fp64" or noise != 0
        changes: dict[str, Any] = {"fault": {}} if is_altered else {}
        if rung == "fp64" and not run.workload.is_script:
            changes["precision"] = "fp32"
        if why := why_not_replayable(self.store, run) or (None if self._may_replay else "was made earlier"):
            raise self._not_replayable(f"it {why}")
        settings = replay_settings(run.settings or {}, changes)
        how = " and ".join(words for words, holds in (("in fp64", rung == "fp64"), ("with noise", noise)) if holds)
        announce(f"replaying {run.run} {how}".strip())
        try:
            with replay_execution(run, settings, sketches={"rung": rung, "noise": noise}) as execution:
                return train_and_store(execution, "replaying", data_from=self.store, into=scratch)
        except UsageError as error:
            raise (EvidenceError(str(error)) if is_altered else self._not_replayable(str(error))) from error

    def _sketches_of(self, scratch: Store, again: Run) -> Sketches:
        if (sketches := stored.read_sketches(scratch, again.run, "native")) is None:
            raise EvidenceError(_failure_of(scratch, again))
        return sketches

    def _not_replayable(self, why: str) -> EvidenceError:
        script = (self.run.settings or {}).get("script")
        subject = f"workload={self.run.workload.get('model')} ..."
        if self.run.workload.is_script:
            subject = f"-- {shlex.join(script) if script else 'python train.py'}"
        return EvidenceError(
            f"Run {self.run.run} is not calibrated, and {why.removesuffix('.')}. To calibrate that side, run this with "
            f"its code and data: trainprint record calibrate=true {subject}"
        )


def _failure_of(scratch: Store, replay: Run) -> str:
    """A replay's log is neither shown nor kept, and a launcher's exit status does not tell what a rank raised."""
    error = replay.error or f"it ended after step {replay.last_step}"
    raised = _EXCEPTION.search("\n".join(scratch.logs(replay.run).values()))
    return f"{error} ({raised[0].strip()})" if raised and "raised" not in error and "Error" not in error else error
