"""Composes Hydra's config groups and the user's overrides into validated settings."""

import itertools
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainprint.core.engine_settings import resolve_engine
from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.node_names import local_node_name, require_node_name
from trainprint.core.settings import Settings
from trainprint.core.validation import validated
from trainprint.flows.config_dir import check_config_dir

_MAX_JOBS = 10_000
_MAX_OVERRIDE_LENGTH = 16_384
_GROUPS = ("workload", "precision", "engine", "expectations")
_SECTIONS = (*_GROUPS, "data", "checkpoint", "baseline")
_PATHS = ("data.train", "data.eval", "init_from", "resume", "checkpoint.dir")
# Hydra would read name=1e3 as a number, and would not read name=run[01] at all.
_TEXT_KEYS = {"name", "node", "fault.tensor", "fault.node", *_PATHS}
_TEXT_KEYS |= {"engine.rendezvous", "engine.hostfile", "engine.folder", "engine.partition", "engine.nodelist"}
_NOT_FOR_SCRIPTS = {
    *("workload", "size", "action", "epochs", "batch_size", "precision", "device", "engine"),
    *("init_from", "resume", "checkpoint", "data.text_column", "data.label_column"),
}
_PRESETS: dict[str, Any] = {"steps": 20, "epochs": None, "warmup": 1, "batch_size": 8, "seed": 0, "check_frequency": 20}

OmegaConf.register_new_resolver(
    "by_size", lambda tiny, full, *, _root_: full if _root_.size == "full" else tiny, replace=True
)


def configure(overrides: Sequence[str], *, script: Sequence[str] = (), config_dir: Path | None = None) -> Settings:
    return configure_sweep(overrides, script=script, config_dir=config_dir, sweep=False)[0][1]


def configure_sweep(
    overrides: Sequence[str], *, script: Sequence[str] = (), config_dir: Path | None = None, sweep: bool = True
) -> list[tuple[list[str], Settings]]:
    """Return each job's swept overrides and its settings. All jobs are validated before any of them runs."""
    config_dir = config_dir and check_config_dir(config_dir)
    searchpath = [f"hydra.searchpath=[{_quoted(f'file://{config_dir}')}]"] if config_dir else []
    with initialize_config_module("trainprint.conf", version_base="1.3"):
        choices = [_expand(override, sweep) for override in overrides]
        if math.prod(map(len, choices)) > _MAX_JOBS:
            raise UsageError(f"the sweep has more than {_MAX_JOBS:,} jobs")
        jobs = []
        for job in itertools.product(*choices):
            swept = [override for override, options in zip(job, choices, strict=True) if len(options) > 1]
            jobs.append((swept, _settings(job, searchpath, list(script), config_dir)))
    return jobs


def key_of_override(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _expand(override: str, sweep: bool) -> list[str]:
    prefixed_key, equals, value = override.partition("=")
    if len(override) > _MAX_OVERRIDE_LENGTH:
        raise UsageError(f"the override of '{prefixed_key[:40]}' is over {_MAX_OVERRIDE_LENGTH:,} characters long")
    if override.startswith("~"):
        raise UsageError(f"a setting cannot be deleted. To unset it: {key_of_override(override)}=null")
    if not equals:
        raise UsageError(f"'{override}' is not KEY=VALUE. A script's command goes after '--'.")
    if key_of_override(override).split(".")[0].split("/")[0] == "hydra":
        raise UsageError(f"'{prefixed_key}' is one of Hydra's own settings, which trainprint does not use")
    if key_of_override(override) in _TEXT_KEYS and value != "null" and not value.startswith(("'", '"')):
        return [f"{prefixed_key}={_quoted(text)}" for text in (value.split(",") if sweep else [value])]
    try:
        parsed = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides([override])[0]
    except (HydraException, RecursionError) as error:
        # The parser's own message names only its internals.
        raise UsageError(
            f"cannot read the override {override[:200]!r}. Write KEY=VALUE on one line, pair its brackets and quotes, "
            "and put a value with unusual characters in quotes."
        ) from error
    if not parsed.is_sweep_override():
        return [override]
    if not sweep:
        raise UsageError(f"'{override}' has several values. Add -m to sweep them, or quote the value.")
    if not parsed.is_discrete_sweep():
        raise UsageError(f"'{override}' is not a list or range of values")
    values = list(itertools.islice(parsed.sweep_string_iterator(), _MAX_JOBS + 1))
    if not values:
        raise UsageError(f"'{override}' sweeps no value")
    return [f"{prefixed_key}={value}" for value in values]


def _quoted(text: str) -> str:
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _settings(overrides: Sequence[str], searchpath: list[str], script: list[str], config_dir: Path | None) -> Settings:
    keys = [key_of_override(override) for override in overrides]
    for key in keys:
        if script and (key in _NOT_FOR_SCRIPTS or key.split(".")[0] in _NOT_FOR_SCRIPTS):
            raise UsageError(f"'{key}' is a setting of the built-in training loop. A script decides that itself.")
    if not script and "first_step" in keys:
        raise UsageError("first_step numbers a script's steps. A built-in workload takes it from resume=CHECKPOINT.")
    with _explain_hydra_errors(overrides, searchpath):
        config = compose("config", [*searchpath, *overrides], return_hydra_config=True)
        workload_name = config.hydra.runtime.choices.workload
        values: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]), resolve=True
        )
    known = list(_dotted_keys(values))
    sections = {name: values.get(name) for name in _SECTIONS}
    sections["workload.presets"] = (sections["workload"] or {}).get("presets", {})
    for name, section in sections.items():
        if not isinstance(section, dict):
            raise UsageError(f"'{name}' holds several settings, and cannot be {section!r}. Set {name}.KEY=VALUE.")
    values = _with_defaults(values, workload_name, script, keys) | {"config_dir": config_dir}
    settings = validated(Settings, "", values, known=[key for key in known if key not in keys])
    require_node_name(settings.node)
    return settings


def _with_defaults(
    values: dict[str, Any], workload_name: str, script: list[str], overridden: list[str]
) -> dict[str, Any]:
    """Fill in every default that depends on the workload or the machine."""
    options = values.pop("workload")
    presets: dict[str, Any] = _PRESETS | ({"steps": None, "batch_size": None} if script else options.pop("presets", {}))
    if values["steps"] is not None or values["epochs"] is not None:
        presets |= {"steps": None, "epochs": None}
    if isinstance(values["steps"], int) and values["steps"] > 0:
        presets["warmup"] = min(presets["warmup"], values["steps"] - 1)
    values["engine"] = resolve_engine(values["engine"])
    if isinstance(each := presets.pop("batch_size_per_rank", None), int):
        trainers = values["engine"].get("workers") or values["engine"]["ranks"]
        presets["batch_size"] = each * trainers if isinstance(trainers, int) else each
    if "precision" in presets and {"precision", "precision.name"}.isdisjoint(overridden):
        values["precision"] = {"name": presets["precision"]}
    values |= {name: preset for name, preset in presets.items() if values.get(name) is None}
    # YAML reads a bare `off` as false.
    values["determinism"] = "off" if values["determinism"] is False else values["determinism"]
    if values["threads"] is None and not (script and values["determinism"] == "off"):
        values["threads"] = 1
    if values["name"] is None:
        values["name"] = " ".join(shlex.join(script).split())[:4096] if script else workload_name
    if values["node"] is None:
        values["node"] = local_node_name()
    values["action"] = values["action"] or "train"
    values["precision"] = values["precision"].get("name")
    values["baseline"]["missing"] = values["baseline"]["missing"] or ("fail" if os.environ.get("CI") else "create")
    for key in _PATHS:
        section, _, name = key.rpartition(".")
        holder = values[section] if section else values
        if isinstance(holder[name], str):
            holder[name] = Path(holder[name]).expanduser().absolute()
    if script:
        return values | {"workload": None, "script": script}
    if "_target_" not in options:
        raise UsageError(f"the YAML file of the workload '{workload_name}' has no _target_")
    described = {name: options.pop(name) for name in ("revision", "reads") if name in options}
    workload = {"name": workload_name, "target": options.pop("_target_"), **described, "options": options}
    return values | {"workload": workload}


@contextmanager
def _explain_hydra_errors(overrides: Sequence[str], searchpath: list[str]) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        known = [option for option in error.options or () if not option.startswith("_")]
        raise UsageError(
            f"there is no {group} '{name}'.{did_you_mean(name, known)} The known ones are: {', '.join(known)}."
        ) from error
    except UnicodeError as error:
        raise UsageError("a file in --config-dir is not UTF-8, the only encoding that Hydra reads") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UsageError(_misspelling(overrides, searchpath) or f"bad settings: {str(error).strip()}") from error


def _misspelling(overrides: Sequence[str], searchpath: list[str]) -> str | None:
    groups = [override for override in overrides if override.partition("=")[0] in _GROUPS]
    try:
        known = list(_dotted_keys(OmegaConf.to_container(compose("config", [*searchpath, *groups]))))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError):
        return None
    for override in overrides:
        if not override.startswith("+") and (key := key_of_override(override)) not in known:
            inside = [name for name in known if name.endswith(f".{key}") and ".presets." not in name]
            hint = f" Did you mean '{inside[0]}'?" if inside else did_you_mean(key, known)
            return f"there is no setting '{key}'.{hint}"
    return None


def _dotted_keys(values: Any, prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, f"{prefix}{name}.")
