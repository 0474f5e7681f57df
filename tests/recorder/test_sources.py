"""What counts as the user's code, data and settings. Each case is a real Python process, without torch."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import textwrap
from contextlib import closing
from dataclasses import dataclass

import pytest

from tests.support import ROOT
from trainprint.core.context import Context
from trainprint.core.platform import Platform
from trainprint.recorder.variables import WHOLE_ENVIRONMENT

PROGRAM = """
import json, os, sys
from trainprint.recorder.sources import Sources
sources = Sources({job!r})
sources.start(script_arguments=sys.argv[1:])
{body}
fields, context = sources.describe()
print(json.dumps([fields, context.to_json()]))
"""
# trainprint has never heard of this library, which caches files and generates code as the well-known ones do.
LIBRARY = """
import importlib.util, os, pathlib

def read(path):
    return pathlib.Path(path).read_text()

def defaults():
    return read(pathlib.Path(__file__).with_name("defaults.json"))

def setting():
    return os.environ.get("LIBRARY_SETTING")

def prepare(source, folder, cache_dir=None):
    entry = pathlib.Path(cache_dir or folder(), "entry.py")
    if not entry.exists():
        import newlib_builder
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(f"VALUE = {read(source)!r}")
        entry.with_suffix(".json").write_text(str(os.getpid()))
    read(entry.with_suffix(".json"))
    spec = importlib.util.spec_from_file_location(f"built_{os.getpid()}", entry)
    module = importlib.sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
"""
EXTENSION_BUILDER = """
import importlib.util, os, pathlib, subprocess

SOURCE = '''#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "cuda_utils", __FILE__, -1};
PyMODINIT_FUNC PyInit_cuda_utils(void) { return PyModule_Create(&module); }'''

def load():
    import sysconfig
    built = pathlib.Path(os.environ["TRITON_HOME"], ".triton", "cache", "KEY", "cuda_utils.so")
    built.parent.mkdir(parents=True)
    built.with_suffix(".c").write_text(SOURCE)
    headers = sysconfig.get_path("include")
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-I{headers}", built.with_suffix(".c"), "-o", built])
    importlib.util.module_from_spec(importlib.util.spec_from_file_location("cuda_utils", built))
"""


@dataclass
class Seen:
    platform: Platform
    context: Context
    printed: str


class Project:
    def __init__(self, root):
        self.root, self.folder = root, root / "project"
        self.site = root / sysconfig.get_path("purelib", "posix_user", {"userbase": "base"})
        self.write(self.site / "newlib" / "__init__.py", LIBRARY)
        self.write(self.site / "newlib" / "defaults.json", "1")
        self.write(self.site / "newlib_builder.py", "")
        self.write("train.txt", "one")
        (root / "job").mkdir()

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, body, *arguments, **variables):
        self.write("train.py", PROGRAM.format(job=str(self.root / "job"), body=textwrap.dedent(body)))
        places = {"HOME": str(self.root / "home"), "PYTHONUSERBASE": str(self.root / "base"), "XDG_CACHE_HOME": ""}
        places["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(self.site)])
        command = [sys.executable, "train.py", *arguments]
        printed = subprocess.check_output(command, cwd=self.folder, env=os.environ | places | variables, text=True)
        fields, context = json.loads(printed)
        return Seen(Platform(fields), Context.from_json(context), printed)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        "lambda: os.path.expanduser('~/.cache/newlib')",
        "lambda: os.path.expanduser('~/.newlib')",
        "lambda: os.environ['NEWLIB_HOME']",
        "lambda: os.path.join(os.environ['TMPDIR'], 'newlib')",
        "lambda: '.newlib'",
        "lambda: 'built'",
        "None, cache_dir='kept'",
    ],
)
def test_a_librarys_cache_is_neither_code_nor_data_wherever_it_lies(project, arguments):
    body = f"import newlib\nnewlib.prepare('train.txt', {arguments})"
    variables = {"NEWLIB_HOME": str(project.root / "scratch"), "TMPDIR": str(project.root / "temporary")}
    cold, warm = project.run(body, **variables), project.run(body, **variables)
    assert "package:newlib_builder" in cold.platform.keys() - warm.platform.keys()
    assert cold.platform.changes_to(warm.platform) == {}
    assert cold.context.files == warm.context.files == {}
    assert "train.txt" in cold.context.indirect_files


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_module_that_triton_builds_is_not_the_users_code(project):
    """Triton's launcher is an extension that holds the path of the temporary folder that it was compiled in."""
    (project.site / "newlib" / "builder.py").write_text(EXTENSION_BUILDER)
    body = "import newlib.builder\nnewlib.builder.load()\nassert 'cuda_utils' in sys.modules"
    one, other = (project.run(body, TRITON_HOME=str(project.root / node)) for node in ("one", "other"))
    assert one.platform.changes_to(other.platform) == {} and "module:cuda_utils" not in one.platform


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("open('train.txt').read()", []),
        ("import newlib; newlib.read('train.txt')", []),
        ("import numpy; numpy.loadtxt('train.txt', dtype=str)", []),
        ("pass", ["--data=train.txt"]),
    ],
)
def test_a_file_that_the_user_opens_or_names_is_data(project, body, arguments):
    before = project.run(body, *arguments)
    project.write("train.txt", "two")
    after = project.run(body, *arguments)
    assert list(before.platform.changes_to(after.platform)) == ["data"]
    assert before.context.files["train.txt"] != after.context.files["train.txt"]


def test_a_project_inside_a_cache_folder_is_still_the_users(tmp_path):
    (tmp_path / "CACHEDIR.TAG").write_text("")
    project = Project(tmp_path)
    project.write("helpers.py", "")
    project.write("downloads/CACHEDIR.TAG", "")
    project.write("downloads/entry", "")
    seen = project.run("import helpers; open('train.txt').read(); open('downloads/entry').read()")
    assert ("module:helpers" in seen.platform, list(seen.context.files)) == (True, ["train.txt"])


def test_settings_outside_the_platform_are_kept_beside_it(project):
    def write_settings(value):
        project.write("saved.json", value)
        project.write(project.site / "newlib" / "defaults.json", value)
        with closing(sqlite3.connect(project.folder / "settings.db")) as database:
            database.execute(f"create table table_{value} (value)")

    body = """
        import newlib, pathlib, sqlite3
        newlib.defaults()
        pathlib.Path("saved.json").write_text(pathlib.Path("saved.json").read_text())
        sqlite3.connect("file:settings.db?mode=ro", uri=True).execute("select * from table_1")
    """
    write_settings("1")
    first, again = project.run(body), project.run(body)
    assert first.context == again.context
    write_settings("2")
    changed = project.run(body)
    assert first.platform.changes_to(changed.platform) == {}
    before, after = (each.context.files | each.context.indirect_files for each in (first, changed))
    differing = {name for name in before if before[name] != after[name]}
    assert differing == {"saved.json", "settings.db", "site-packages/newlib/defaults.json"}


def test_what_a_run_writes_is_not_its_data(project):
    body = """
        open("log.txt", "a").write(str(os.getpid()))
        open("log.txt").read()
        count = open("count.txt").read()
        open("count.txt", "w").write(count + "1")
    """
    project.write("count.txt", "")
    first, second = project.run(body), project.run(body)
    assert first.platform.changes_to(second.platform) == {}
    assert (second.context.files, list(second.context.rewritten_files)) == ({}, ["count.txt"])


@pytest.mark.parametrize("family", ["module", "package"])
def test_an_optional_import_that_appears_or_disappears_is_a_change(project, family):
    body = "try:\n    import fastloss\nexcept ImportError:\n    pass"
    without = project.run(body).platform
    project.write((project.site if family == "package" else project.folder) / "fastloss.py", "")
    with_it = project.run(body).platform
    assert list(without.changes_to(with_it)) == list(with_it.changes_to(without)) == [f"{family}:fastloss"]


def test_a_package_that_is_installed_and_never_imported_is_no_change(project):
    before = project.run("pass").platform
    project.write(project.site / "unused.py", "")
    assert before.changes_to(project.run("pass").platform) == {}


def test_the_names_of_variables_are_kept_and_never_their_values(project):
    project.write("helpers.py", "import os\nos.getenv('BY_HELPER')")
    body = """
        import helpers, newlib, omegaconf
        os.environ["TOKEN"], os.environ.get("UNSET"), "ASKED" in os.environ, os.path.expandvars("$EXPANDED")
        omegaconf.OmegaConf.create({"rate": "${oc.env:BY_CONFIG}"}).rate
        newlib.setting()
    """
    secret = "hunter2"
    seen = project.run(body, TOKEN=secret, ASKED="", BY_CONFIG=secret, LIBRARY_SETTING=secret, UNREAD=secret)
    expected = {"TOKEN": True, "ASKED": True, "BY_CONFIG": True, "UNSET": False, "EXPANDED": False, "BY_HELPER": False}
    assert seen.context.variables == expected
    assert secret not in seen.printed
    assert seen.platform == project.run(body, TOKEN="other", BY_CONFIG="other").platform


def test_a_copy_of_the_environment_is_not_listed_name_by_name(project):
    assert project.run("dict(os.environ); os.environ.copy()").context.variables == {WHOLE_ENVIRONMENT: True}


def test_the_variables_of_a_pydantic_settings_class_are_named(project):
    body = """
        import pydantic_settings
        class Settings(pydantic_settings.BaseSettings, env_prefix="train_"):
            rate: float = 0
            decay: float = 0
        Settings()
    """
    assert project.run(body, TRAIN_RATE="1").context.variables == {"TRAIN_RATE": True, "TRAIN_DECAY": False}


def test_odd_calls_behave_as_they_do_unwatched(project):
    os.mkfifo(project.folder / "pipe")
    body = """
        import newlib, sqlite3
        for call in (lambda: os.environ[1], lambda: open("a\\0b"), lambda: newlib.read("."), lambda: open("absent")):
            try:
                call()
            except (TypeError, ValueError, OSError):
                continue
            raise SystemExit("no error")
        sqlite3.connect(":memory:"), open(os.dup(0)), os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        os.environb.get(b"BYTES"), open(b"train.txt").read()
    """
    seen = project.run(body, "pipe")
    assert (list(seen.context.files), seen.context.variables) == (["train.txt"], {"BYTES": False})
