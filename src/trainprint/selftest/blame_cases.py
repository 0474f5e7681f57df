"""The cases of the blame campaign: healthy changes to a script, and faults like those of hardware."""

import io
import pickle
import sqlite3
import struct
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import product

import numpy as np

Files = Mapping[str, str | bytes | None]
"""The content of files by their path in the project. None deletes one, and `-> TARGET` makes a symbolic link."""

_SCRIPT = files("trainprint.selftest").joinpath("blame_script.txt").read_text()
_HELPERS = """
import os, torch
Activation = torch.nn.Tanh
def setting():
    return float(os.getenv("HELPER_SETTING", 0))
"""
_TOOLKIT = """
import json, pathlib
def setting():
    return json.loads(pathlib.Path(__file__).with_name("defaults.json").read_text())
"""
_FAST_LOSS = "def distance(values, target):\n    return ((values - target) / 3).square().mean() * 9\n"


@dataclass(frozen=True)
class BlameCase:
    group: str
    name: str
    files: Files = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    before: "BlameCase | None" = None
    """How the baseline's project differs from the usual one."""
    is_fault: bool = False


def _array(value: float) -> bytes:
    np.save(file := io.BytesIO(), np.float32(value))
    return file.getvalue()


def _database(value: float) -> bytes:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table settings as select ? as value", (value,))
        connection.commit()
        return connection.serialize()


def _settings_files(value: int) -> dict[str, tuple[str, str | bytes]]:
    return {
        "a JSON file": ("settings.json", f"{value}"),
        "a TOML file": ("settings.toml", f"value = {value}"),
        "an INI file": ("settings.ini", f"[training]\nvalue = {value}"),
        "a file that the script saves back": ("saved_back.json", f"{value}"),
        "a pickle": ("settings.pickle", pickle.dumps(value)),
        "a NumPy file": ("settings.npy", _array(value)),
        "a file that C code reads": ("settings.bin", struct.pack("f", value)),
        "a value in SQLite": ("settings.db", _database(value)),
        "the output of a command": ("from_command.txt", f"{value}"),
        "the target of a link": ("link", f"-> {value}"),
        "labels that a data worker reads": ("labels.txt", f"{value}"),
        "a JSON file inside a package": ("toolkit/defaults.json", f"{value}"),
    }


def usual_project() -> Files:
    code = {"train.py": _SCRIPT, "helpers.py": _HELPERS, "toolkit/__init__.py": _TOOLKIT}
    return {**code, **dict(_settings_files(0).values()), "shards/first": "", "switches/.keep": ""}


def _switches(group: str, name: str, *switches: str) -> BlameCase:
    return BlameCase(group, name, {f"switches/{switch}": "" for switch in switches})


def healthy_cases() -> list[BlameCase]:
    usual_variables = BlameCase("", "with variables", variables={"SETTING": "1", "RACE": "0"})
    with_fast_loss = BlameCase("", "with a fast loss", {"fast_loss.py": _FAST_LOSS})
    return [
        BlameCase("settings", "a new variable", variables={"SETTING": "1"}),
        BlameCase("settings", "a variable's new value", variables={"SETTING": "2"}, before=usual_variables),
        BlameCase("settings", "a variable that only has to exist", variables={"HAS_SETTING": ""}),
        BlameCase("settings", "a variable that a helper reads", variables={"HELPER_SETTING": "1"}),
        BlameCase("settings", "an argument's default from a variable", variables={"DEFAULT_ARGUMENT": "1"}),
        BlameCase("settings", "an argument", arguments=["--argument=1"]),
        *(BlameCase("settings", name, dict([change])) for name, change in _settings_files(1).items()),
        BlameCase("settings", "a file that only has to exist", {"marker": ""}),
        BlameCase("settings", "one more file in a folder", {"shards/second": ""}),
        BlameCase("settings", "the hour", variables={"TZ": "UTC-7"}),
        _switches("settings", "gradient clipping", "clip"),
        _switches("settings", "an evaluation at another step", "late_evaluation"),
        BlameCase("code", "an edit to the script", {"train.py": _SCRIPT.replace(") / 10", ") / 10 + 1")}),
        BlameCase("code", "an edit to a module", {"helpers.py": _HELPERS.replace("Tanh", "GELU")}),
        BlameCase("code", "a package's new version", {"toolkit/__init__.py": _TOOLKIT.replace("return", "return 1 +")}),
        BlameCase("code", "an optional module appears", with_fast_loss.files),
        BlameCase("code", "an optional module disappears", {"fast_loss.py": None}, before=with_fast_loss),
        BlameCase("caches", "a cold cache", {"cache/batches.npy": None}),
        BlameCase("caches", "a warm cache"),
        BlameCase(
            "caches", "compiled files in another folder", variables={"TORCHINDUCTOR_CACHE_DIR": "{project}/built"}
        ),
        BlameCase("flags", "another instruction set", variables={"ATEN_CPU_CAPABILITY": "default"}),
        BlameCase("flags", "MKL's compatible mode", variables={"MKL_CBWR": "COMPATIBLE"}),
        _switches("flags", "no oneDNN", "no_mkldnn"),
        _switches("flags", "two threads", "two_threads"),
        _switches("flags", "a lower matmul precision", "medium_precision"),
        _switches("flags", "autocast", "autocast"),
        BlameCase("races", "a race under a new variable", variables={"RACE": "1"}),
        BlameCase("races", "a race under a variable's new value", variables={"RACE": "1"}, before=usual_variables),
        _switches("races", "a race under an unseen setting", "race"),
        _switches("races", "a rare race, with cudnn.benchmark", "lucky_race", "benchmark"),
        _switches("races", "a rare race, with warn_only", "lucky_race", "warn_only"),
        _switches("races", "a rare race, with free algorithms", "lucky_race", "free_algorithms"),
    ]


def fault_cases() -> list[BlameCase]:
    # The step and the seed of the fault in the run, and in its rerun.
    timings = {"once": ["2-1"], "now and then": ["2-1", "3-2"], "always": ["2-1", "2-1"]}
    sizes = {"one bit": ["bit"] * 3, "many bits": ["tile", "stride", "stuck"]}
    cases = []
    for (timing, strikes), (size, patterns) in product(timings.items(), sizes.items()):
        for site, pattern in zip(("forward", "gradient", "weight"), patterns, strict=True):
            orders = {f"faults/{run}-{site}-{pattern}-{strike}": "" for run, strike in enumerate(strikes)}
            cases.append(BlameCase(f"{size}, {timing}", f"{pattern} ({site})", orders, is_fault=True))
    upgraded = {"NCCL_ALGO": "Ring"}
    single_flips = [case for case in cases if case.name == "bit (gradient)"]
    return cases + [
        BlameCase("one bit, after an upgrade", case.group, case.files, upgraded, is_fault=True) for case in single_flips
    ]
