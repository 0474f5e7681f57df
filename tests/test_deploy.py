"""The files in deploy/, as far as they need no scheduler. tests/cluster has Slurm and Kubernetes themselves."""

import json
import os
import subprocess

import pytest

from tests.deployment import install
from tests.store.making import add_changed, add_run, cli
from trainprint.core.places import DeviceFault
from trainprint.store.store import Store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    cli(store, "check", add_run(store, node="good").run)
    cli(store, "check", add_changed(store, {"device_fault": DeviceFault("it has an ECC error")}, node="bad").run)
    return store


def answers(folder, node):
    """Run the commands that NHC and node-problem-detector are given, and return their exit codes and lines."""
    (rule,) = json.loads((folder / "node-problem-detector.json").read_text())["rules"]
    commands = [(folder / "nhc.conf").read_text().split()[-2:], [rule["path"], *rule["args"]]]
    variables = os.environ | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "NODE_NAME": node}
    done = [
        subprocess.run([path.replace("/etc/trainprint", str(folder)), *words], env=variables, capture_output=True)
        for path, *words in commands
    ]
    return [(each.returncode, each.stdout.decode().partition(":")[0]) for each in done]


@pytest.mark.parametrize(
    ("node", "state", "codes"), [("good", "sound", (0, 0)), ("bad", "drain", (1, 1)), ("new", "unknown", (0, 2))]
)
def test_nhc_and_node_problem_detector_get_the_nodes_state(store, tmp_path, node, state, codes):
    folder = install(tmp_path, TRAINPRINT_STORE=store.location)
    assert answers(folder, node) == [(code, state) for code in codes]


@pytest.mark.parametrize("line", ["TRAINPRINT=/absent", "TRAINPRINT=false", "TRAINPRINT=true", "X='unclosed"])
def test_a_broken_installation_neither_drains_nor_passes(store, tmp_path, line):
    folder = install(tmp_path, TRAINPRINT_STORE=store.location)
    (folder / "secrets").write_text(line)
    assert answers(folder, "bad") == [(0, "unknown"), (2, "unknown")]
