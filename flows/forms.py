"""A schedule's settings as the Prefect UI shows them: a typed form."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trainprint.core.settings import Settings
from trainprint.fleet.options import JOB_DEFAULTS
from trainprint.flows.configure import configure_sweep, key_of_override

_TYPED = {"workload": str, "size": str, "precision": str, "steps": int, "batch_size": int, "seed": int, "device": str}


class JobForm(BaseModel):
    """What to train. An empty field keeps its default."""

    model_config = ConfigDict(extra="forbid", title="Job")

    workload: str = Field("", description="encoder, gpt2-small, bert-base, resnet50, ...")
    size: Literal["tiny", "full"] = Field("tiny", description="The model's size")
    precision: str = Field("", description="fp32, tf32, fp16, bf16 or fp8")
    steps: int | None = Field(None, ge=1, description="Optimizer steps, warm-up included")
    batch_size: int | None = Field(None, ge=1, description="Samples in a step")
    seed: int | None = Field(None, ge=0, description="Decides the initial weights and the order of the data")
    device: str = Field("", description="auto, cpu, cuda:N, or all for each GPU on its own")
    overrides: list[str] = Field([], description="Any other settings, each as KEY=VALUE")
    sweep: bool = Field(False, description="One job for each value of KEY=A,B in the overrides")
    script: list[str] = Field([], description="Your own training command, word by word, in place of a workload")
    store: str = Field(description="The folder or s3:// URL that holds runs and baselines")
    folder: str = Field(description="The working folder, which relative paths start from")
    config_dir: str = Field("", description="A folder with more workloads, engines or expectations")

    @classmethod
    def filled(
        cls, overrides: Sequence[str], script: list[str], store: str, config_dir: Path | None, *, sweep: bool
    ) -> Self:
        typed: dict[str, object] = {}
        others = []
        for key, override in {key_of_override(override): override for override in overrides}.items():
            value = override.partition("=")[2]
            is_plain = value.replace("-", "").replace(":", "").isalnum() and value != "null"
            if key in _TYPED and is_plain and (_TYPED[key] is str or value.isdecimal()):
                typed[key] = _TYPED[key](value)
            else:
                others.append(override)
        place = {"store": store, "folder": os.getcwd(), "config_dir": str(config_dir.absolute()) if config_dir else ""}
        return cls.model_validate({**typed, "overrides": others, "script": script, "sweep": sweep, **place})

    def jobs(self) -> list[tuple[list[str], Settings]]:
        typed = [f"{key}={value}" for key in _TYPED if (value := getattr(self, key)) not in (None, "", "tiny")]
        overrides = {key_of_override(word): word for word in (*JOB_DEFAULTS, *typed, *self.overrides)}
        config_dir = Path(self.config_dir) if self.config_dir else None
        return configure_sweep(list(overrides.values()), script=self.script, config_dir=config_dir, sweep=self.sweep)
