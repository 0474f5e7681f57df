"""The settings of one job, validated. conf/config.yaml has their defaults, and docs/settings.md their meaning."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from trainprint.core.durations import seconds_in
from trainprint.core.engine_settings import EngineSettings
from trainprint.core.findings import Code
from trainprint.core.probe_result import PROBE_TARGET
from trainprint.core.workload_spec import WorkloadSpec

Count = Annotated[int, Field(ge=1, le=10**9, strict=True)]
Position = Annotated[int, Field(ge=0, le=2**62, strict=True)]
Fraction = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Label = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f\x7f]*$")]
TensorKind = Literal["input", "activation", "loss", "local_gradient", "gradient", "weight", "buffer", "optimizer"]
_MAX_SOAK_DAYS = 30


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="constants")


class WorkloadSettings(Section):
    name: str
    target: str = Field(description="The Workload class, by its dotted name")
    revision: int = Field(1, description="Raised when the workload's own code moves the bits")
    reads: Literal["sentences", "slots"] | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class DataSettings(Section):
    train: Path | None = None
    eval: Path | None = None
    text_column: int | str | None = None
    label_column: int | str | None = None


class CheckpointSettings(Section):
    dir: Path | None = None
    every: Count | None = None

    @model_validator(mode="after")
    def _require_a_folder(self) -> Self:
        if self.every and self.dir is None:
            raise ValueError("checkpoint.every needs checkpoint.dir")
        return self


class BaselineSettings(Section):
    missing: Literal["create", "fail"] = "create"


class CheckSettings(Section):
    max_slowdown: Fraction | None = None
    allow_drift: bool = False
    drift_rtol: Fraction = 0.01
    findings: Literal["report", "fail"] = "report"
    ignore: list[Code] = Field(default_factory=list)

    @model_validator(mode="after")
    def _require_equal_replicas(self) -> Self:
        if "replicas_differ" in self.ignore:
            raise ValueError("check.ignore cannot silence replicas_differ, which always fails")
        return self


class Expectations(Section):
    """Great Expectations' own, each a `type` with its arguments, for the table of that name."""

    data: list[dict[str, Any]] = Field(default_factory=list)
    steps: list[dict[str, Any]] = Field(default_factory=list)
    run: list[dict[str, Any]] = Field(default_factory=list)
    findings: list[dict[str, Any]] = Field(default_factory=list)


class FaultSettings(Section):
    step: Position | None = None
    kind: TensorKind = "gradient"
    tensor: str | None = None
    index: Position | list[Position] = 0
    bit: Annotated[int, Field(ge=0, le=63)] = 0
    rank: Position = 0
    node: str | None = None
    recurrence: Literal["transient", "persistent", "intermittent"] = "transient"

    @model_validator(mode="after")
    def _require_a_step(self) -> Self:
        if self.step is None and any(
            getattr(self, name) != item.default for name, item in type(self).model_fields.items()
        ):
            raise ValueError("a fault needs fault.step")
        return self


class Settings(Section):
    """Either `workload` or `script` is set."""

    workload: WorkloadSettings | None
    script: list[str] = Field(default_factory=list)
    config_dir: Path | None = None
    name: Label
    node: Label
    size: Literal["tiny", "full"] = "tiny"
    action: Literal["train", "infer"] = "train"
    steps: Count | None = None
    epochs: Count | None = None
    warmup: Position = 1
    batch_size: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    precision: str = "fp32"
    threads: Annotated[int, Field(ge=1, le=4096, strict=True)] | None = 1
    device: str = "auto"
    determinism: Literal["strict", "off"] = "strict"
    check_frequency: Count = 20
    every: Count = 1
    kinds: Annotated[list[TensorKind | Literal["rng"]], Field(min_length=1)] | None = None
    first_step: Count = 1
    dry_run: bool = False
    calibrate: bool = False
    timeout: Annotated[float, Field(gt=0)] = 900
    duration: float | None = Field(None, description="Of a soak, in seconds")
    orchestrator: Literal["prefect", "none"] = "prefect"
    init_from: Path | None = None
    resume: Path | None = None
    checkpoint: CheckpointSettings = CheckpointSettings()
    data: DataSettings = DataSettings()
    engine: EngineSettings = EngineSettings()
    baseline: BaselineSettings = BaselineSettings()
    check: CheckSettings = CheckSettings()
    expectations: Expectations = Expectations()
    fault: FaultSettings = FaultSettings()

    @field_validator("duration", mode="before")
    @classmethod
    def _read_duration(cls, value: Any) -> float | None:
        if value is None:
            return None
        seconds = seconds_in(str(value), max_days=_MAX_SOAK_DAYS)
        if seconds is None or seconds < 0.001:
            raise ValueError(f"it is not a time such as 90s, 30m or 2h, of {_MAX_SOAK_DAYS}d at most")
        return seconds

    @model_validator(mode="after")
    def _require_sense(self) -> Self:
        if self.steps is not None and self.warmup >= self.steps:
            raise ValueError(f"warmup={self.warmup} leaves none of steps={self.steps} to time: steps include warm-up")
        if self.steps is not None and self.first_step > self.steps:
            raise ValueError(f"first_step={self.first_step} is past steps={self.steps}, the number of the last step")
        if self.steps is not None and (self.fault.step or 0) > self.steps:
            raise ValueError(f"fault.step={self.fault.step} is past the last step, {self.steps}")
        if self.resume and self.init_from:
            raise ValueError("set resume or init_from, not both")
        if self.action == "infer" and (self.resume or self.checkpoint.dir):
            raise ValueError("action=infer neither resumes nor saves checkpoints: load weights with init_from")
        if self.kinds is not None and set(self.kinds) == {"rng"}:
            raise ValueError("kinds needs more than rng, which alone is never a difference")
        if self.workload and not self.workload.reads and self.data != DataSettings():
            raise ValueError(f"the workload '{self.workload.name}' makes its own data, and takes no data.* setting")
        return self

    @model_validator(mode="after")
    def _require_a_fitting_engine(self) -> Self:
        engine = self.engine
        if self.workload is None:
            return self
        if (self.batch_size or 0) % engine.trainers:
            sharers = f"engine.workers={engine.workers}" if engine.workers else f"engine.ranks={engine.ranks}"
            raise ValueError(f"batch_size={self.batch_size} does not divide by {sharers}: it is the global batch")
        if self.fault.rank >= engine.ranks:
            raise ValueError(f"the fault cannot be planted: there is no rank {self.fault.rank}")
        if engine.trainers > 1 and ":" in self.device and not self.device.startswith("cpu"):
            raise ValueError(f"device={self.device} would put all ranks on one card. Leave out the number")
        if engine.name == "ps" and self.action == "infer":
            raise ValueError("engine=ps only trains. For action=infer on several ranks, use engine=ddp")
        if engine.name == "ps" and self.precision == "fp16":
            raise ValueError("engine=ps cannot skip a step on all ranks, as precision=fp16 needs. Use precision=bf16")
        if self.workload.target.endswith(".dist_inference.DistInference") and self.action == "train":
            raise ValueError(f"the workload '{self.workload.name}' has nothing to train. Use action=infer")
        return self

    @model_validator(mode="after")
    def _require_nothing_of_a_training_from_the_probe(self) -> Self:
        asked = {
            "epochs": self.epochs,
            "calibrate": self.calibrate,
            "init_from": self.init_from,
            "resume": self.resume,
            "checkpoint.dir": self.checkpoint.dir,
            "engine=ps": self.engine.name == "ps",
        }
        if self.is_probe and (name := next((name for name, value in asked.items() if value), None)):
            raise ValueError(f"the probe trains no model, so it takes no {name}")
        return self

    @property
    def is_probe(self) -> bool:
        return self.workload is not None and self.workload.target == PROBE_TARGET

    def as_overridable(self) -> dict[str, Any]:
        """Return the settings with each value under the key that overrides it."""
        values = self.model_dump(mode="json")
        if workload := values["workload"]:
            workload |= workload.pop("options")
        return values

    def identity(self) -> WorkloadSpec:
        """Return the settings that are meant to decide the bits."""
        subject: dict[str, Any] = {"script": self.name}
        if self.workload:
            subject = {
                "model": self.workload.name,
                "revision": self.workload.revision,
                **{f"workload.{name}": value for name, value in self.workload.options.items()},
                "action": self.action,
                "precision": self.precision,
                "epochs": self.epochs,
                "batch_size": self.batch_size,
                **({"known_answers": True} if self.is_probe else {}),
                **self.engine.identity(),
            }
        return WorkloadSpec.describe(
            subject | {"seed": self.seed, "steps": self.steps},
            determinism=self.determinism,
            threads=self.threads,
            ranks=self.engine.ranks,
            first_step=self.first_step,
            check_frequency=self.check_frequency,
            every=self.every,
            kinds=self.kinds,
        )
