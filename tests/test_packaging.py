import json
import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT, SMALL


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
