import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT, SMALL


def test_every_imported_package_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["fp8"]]
    # Only pytest loads the plugin, and safetensors is watched only where a user's script has it.
    requirements += [line for line in project["optional-dependencies"]["dev"] if line in ("pytest", "safetensors")]
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    imported = set()
    for path in (path for folder in ("src", "flows", "tasks", "data") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert not [name for name in imported if "._vendor" in name]
    # Each GPU build of torch brings the Triton that fits it, under a name of its own.
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"trainprint", "triton"}
    providers = packages_distributions()
    assert not [name for name in packages if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))]


def test_a_wheel_from_a_clone_without_symlinks_runs_the_main_job_anywhere(tmp_path):
    clone = tmp_path / "clone"
    for name in ("src", "flows", "tasks", "conf", "data"):
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for link in [path for path in (clone / "src" / "trainprint").iterdir() if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", clone], check=True, capture_output=True)
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    shutil.rmtree(clone)

    program = "import trainprint.cli.main as m; assert '/site/' in m.__file__; m.entry_point()"
    done = subprocess.run(
        [sys.executable, "-c", program, "run", *SMALL, "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["verdict"] == "baselined"
