"""What the first release stored and offered still works. The release itself is taken from git, and run."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.compatibility.user_program import WORKLOAD
from tests.site import Site
from tests.store import making
from tests.support import ROOT, Cli
from trainprint.store.index import MAX_UNINDEXED
from trainprint.store.store import Store

RELEASE = "7ee3da5"
PROGRAM = Path(__file__).with_name("user_program.py")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The folder that holds the release's `trainprint` package."""
    command = ["git", "archive", RELEASE, "src", "flows", "tasks", "conf", "data"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False) if shutil.which("git") else None
    if archive is None or archive.returncode:
        give_up = pytest.fail if os.environ.get("TRAINPRINT_TEST_EVERYTHING") else pytest.skip
        give_up(f"commit {RELEASE} is not in this clone's history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def run_program(folder, **variables):
    subprocess.run([sys.executable, PROGRAM, "printed.json"], cwd=folder, env=os.environ | variables, check=True)
    return json.loads((folder / "printed.json").read_text())


@pytest.fixture(scope="module")
def old_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def then(release, old_folder):
    printed = run_program(old_folder, PYTHONPATH=str(release))
    assert Path(printed["package"]).is_relative_to(release)
    assert [printed[kind]["verdict"] for kind in ("workload", "script", "loop")] == ["baselined"] * 3
    return printed


@pytest.fixture(scope="module")
def now(then, old_folder, tmp_path_factory):
    """The same program under today's code, on a copy of the store that the release left."""
    printed = run_program(shutil.copytree(old_folder, tmp_path_factory.mktemp("upgraded"), dirs_exist_ok=True))
    assert Path(printed["package"]).is_relative_to(ROOT)
    return printed


def field_paths(value, path=""):
    if isinstance(value, dict):
        return {
            found for key, item in value.items() for found in (f"{path}/{key}", *field_paths(item, f"{path}/{key}"))
        }
    if isinstance(value, list):
        return {found for item in value for found in field_paths(item, f"{path}[]")}
    return set()


@pytest.mark.parametrize("kind", ["workload", "script", "loop"])
def test_the_releases_baseline_gives_match(then, now, kind):
    assert (now[kind]["verdict"], now[kind]["baseline"]) == ("match", then[kind]["run"])
    assert now[kind]["fingerprint"] == then[kind]["fingerprint"]


def test_a_flip_is_found_at_the_same_place_and_digests_have_not_moved(then, now):
    assert now["check"]["verdict"] == then["check"]["verdict"] == "corrupt"
    assert now["check"]["divergence"] == then["check"]["divergence"]
    assert now["python"]["digest"] == then["python"]["digest"]


def test_every_json_field_and_python_call_is_still_there(then, now):
    # Which packages a process has imported is data, and not a field that the release promised.
    missing = {path for path in field_paths(then) - field_paths(now) if "/package:" not in path}
    assert not missing


def test_the_releases_store_and_archive_open_whole(then, old_folder, tmp_path):
    store, imported = Cli(old_folder / "trainprint-store"), Cli(tmp_path / "imported")
    assert imported("import", old_folder / "archive.zip").code == 0
    for cli in (store, imported):
        assert cli("verify").code == 0
        assert [run["run"] for run in cli("runs").json] == [run["run"] for run in then["runs"]]
        assert {each["run"] for each in cli("baseline", "list").json} == {each["run"] for each in then["baseline list"]}
    shown = store("show", then["show"]["run"]).json
    assert {name: shown[name] for name in then["show"] if name != "checks"} == {
        name: value for name, value in then["show"].items() if name != "checks"
    }
    assert then["show"]["checks"][0].items() <= shown["checks"][0].items()


def test_the_release_reads_and_writes_beside_todays_index(release, tmp_path):
    def released(*words):
        command = [sys.executable, "-m", "trainprint", *words, "--json", "--store", store.location]
        variables = os.environ | {"PYTHONPATH": str(release)}
        return json.loads(subprocess.run(command, env=variables, check=True, capture_output=True).stdout)

    def listed():
        return [run["run"] for run in making.cli(store, "runs", "--json").json]

    model = making.add_run(store := Store(tmp_path / "store"))
    for days_old in [30, 1] * MAX_UNINDEXED:
        store.add_run(replace(model, run=making.dated_id(days_old)))
    assert len(listed()) == 2 * MAX_UNINDEXED + 1 and store.files.names("index/runs")
    assert len(released("prune", "--older-than", "7d")["runs"]) == MAX_UNINDEXED
    added = released("import", ROOT / "tests/store/format_1.zip")["runs"]
    assert sorted(listed()) == sorted(run["run"] for run in released("runs")) and set(added) < set(listed())
    assert released("verify")["problems"] == []


def test_the_releases_deployments_run_on_todays_server_and_worker(release, then, old_folder, tmp_path):
    site = Site(shutil.copytree(old_folder, tmp_path / "site"))
    job = [*(word for word in WORKLOAD if not word.startswith("node=")), "check.max_slowdown=1000"]
    try:
        site.start("server", "server", "--port", "0")
        site.variables["PREFECT_API_URL"] = site.greeting("server")["api_url"]
        site.start("worker", "worker", "node=second")
        for words in (["nightly", "node=second"], ["fleet-nightly"]):
            assert site("schedule", "apply", *words, *job, PYTHONPATH=str(release))["outcome"] == "created"
        site.greeting("worker")
        started = [site.post(f"deployments/{each['id']}/create_flow_run") for each in site.read("deployments")]
        messages = [site.finished(each)["state"]["message"] for each in started]
    finally:
        site.stop()
    assert [message.partition(":")[0] for message in messages] == ["match", "match"], messages
