"""A schedule's settings as the Prefect UI shows them: a typed form."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trainprint.core.errors import UsageError
from trainprint.core.settings import Settings
from trainprint.core.text import quote
from trainprint.fleet.options import JOB_DEFAULTS, require_fit_for_a_fleet
from trainprint.flows.configure import configure_sweep, key_of_override

_TYPED = {"workload": str, "size": str, "precision": str, "steps": int, "batch_size": int, "seed": int, "device": str}
_IN_THE_FORMS_WORDS = {
    "Add -m to sweep them": "Turn on Sweep to run each",
    "goes after '--'": "goes into Script",
    "--config-dir": "Config Dir",
    "use --nodes": "use Nodes",
}


class JobForm(BaseModel):
    """What to train. An empty field keeps its default."""

    model_config = ConfigDict(extra="forbid", title="Job")

    workload: str = Field("", description="The model. The default is encoder")
    size: Literal["tiny", "full"] = Field("tiny", description="The model's size")
    precision: str = Field("", description="The default is fp32")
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

    def with_choices(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Add to the JSON schema of a flow's parameters the workloads and precisions on offer, and this store."""
        fields = schema["definitions"][type(self).__name__]["properties"]
        folders = [Path(str(files("trainprint.conf"))), *([Path(self.config_dir)] if self.config_dir else [])]
        for name in ("workload", "precision"):
            known = {path.stem for folder in folders for path in (folder / name).glob("[!_]*.yaml")}
            fields[name]["enum"] = ["", *sorted(known)]
        fields["store"]["default"] = self.store
        return schema

    def jobs_on(self, node: str | None) -> list[tuple[list[str], Settings]]:
        """Return the jobs for one node, or with None for a fleet."""
        config_dir = Path(self.config_dir) if self.config_dir else None
        overrides = self._as_overrides()
        if not self.store.strip():
            raise UsageError("the field Store is empty")
        try:
            jobs = configure_sweep(overrides, script=self.script, config_dir=config_dir, sweep=self.sweep)
            if node is None:
                require_fit_for_a_fleet(jobs, overrides)
        except UsageError as error:
            message = str(error)
            for words, own in _IN_THE_FORMS_WORDS.items():
                message = message.replace(words, own)
            raise UsageError(message) from error
        return [(swept, job.model_copy(update={"node": node}) if node else job) for swept, job in jobs]

    def _as_overrides(self) -> list[str]:
        fields = {key: str(value).strip() for key in _TYPED if (value := getattr(self, key)) is not None}
        given = {key: f"{key}={value}" for key, value in fields.items() if value not in ("", "tiny")}
        for override in filter(None, map(str.strip, self.overrides)):
            if (key := key_of_override(override)) == "node":
                raise UsageError(f"{quote(override)} is refused: a run is stored under the name of its own worker.")
            if given.setdefault(key, override) != override:
                raise UsageError(f"{quote(override)} conflicts with {quote(given[key])}. Set '{key}' in one place.")
        return list(({key_of_override(word): word for word in JOB_DEFAULTS} | given).values())


def applied_store(schema: dict[str, Any] | None) -> str | None:
    """Return the store that `schedule apply` was given, which an edit in the UI leaves alone."""
    fields = (schema or {}).get("definitions", {}).get(JobForm.__name__, {}).get("properties", {})
    store: str | None = fields.get("store", {}).get("default")
    return store
