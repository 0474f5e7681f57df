"""A built-in workload's settings, for a machine that has torch but not Hydra. A test holds them to Hydra's own."""

import re
from pathlib import Path
from typing import Any

import yaml

from trainprint.core.node_names import local_node_name
from trainprint.core.settings import Settings

_PRESETS = Path(__file__).parents[1] / "conf" / "workload"


def workload_settings(name: str, *, size: str = "tiny", options: dict[str, Any] = {}, **changes: Any) -> Settings:  # noqa: B006
    """`options` are the workload's own, and `changes` are any other settings."""
    own = _resolved(_with_defaults(name), size) | options
    presets = _resolved(own.pop("presets"), size)
    if "batch_size_per_rank" in presets:
        presets["batch_size"] = presets.pop("batch_size_per_rank")
    if "steps" in changes:
        presets |= {"epochs": None, "warmup": min(presets["warmup"], changes["steps"] - 1)}
    described = {key: own.pop(key) for key in ("revision", "reads") if key in own}
    workload = {"name": name, "target": own.pop("_target_"), **described, "options": own}
    common = {"workload": workload, "name": name, "node": local_node_name(), "size": size, "orchestrator": "none"}
    return Settings.model_validate(common | presets | changes)


def _with_defaults(name: str) -> dict[str, Any]:
    own = yaml.safe_load((_PRESETS / f"{name}.yaml").read_text(encoding="utf-8"))
    return _with_defaults(own.pop("defaults")[0]) | own if "defaults" in own else own


def _resolved(values: dict[str, Any], size: str) -> dict[str, Any]:
    def resolve(value: Any) -> Any:
        if isinstance(value, str) and (by_size := re.fullmatch(r"\$\{by_size:(.*)}", value)):
            return yaml.safe_load(f"[{by_size[1]}]")[size == "full"]
        if isinstance(value, str) and (sibling := re.fullmatch(r"\$\{\.(\w+)}", value)):
            return resolve(values[sibling[1]])
        return value

    return {name: resolve(value) for name, value in values.items()}
