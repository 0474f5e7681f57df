"""The installed command, a real Prefect server, and real signals."""

import json
import os
import signal
import socket
import subprocess
import time

import httpx
import psutil
import pytest

from tests.support import COMMAND, ROOT, SMALL, is_alive
from trainprint.flows.server import Server
from trainprint.store.store import Store

WITH_PREFECT = [word for word in SMALL if not word.startswith("orchestrator")]
# Fails every look-up and connection that would leave this machine, in every Python process of the job, and notes it.
GUARD = """
import os, sys
def guard(event, args):
    host = args[0] if event == "socket.getaddrinfo" else args[1] if event == "socket.connect" else None
    host = host[0] if isinstance(host, tuple) else host
    host = os.fsdecode(host) if isinstance(host, (str, bytes)) else "/"
    if host not in ("127.0.0.1", "::1", "localhost") and host[:1] != "/":
        with open(os.environ["OUTWARD"], "a") as file:
            print(event, host, file=file)
        raise OSError("outward connection")
sys.addaudithook(guard)
"""


def test_first_runs_race_their_embedded_servers_and_leave_a_history(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    variables = {
        name: value for name, value in os.environ.items() if "ANALYTICS" not in name and name != "DO_NOT_TRACK"
    }
    variables |= {"PYTHONPATH": str(tmp_path), "OUTWARD": str(tmp_path / "outward")}

    def start(*words, **more):
        command = [*COMMAND, "run", "--json", *WITH_PREFECT, *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=variables | more, **pipes)

    # Prefect reads braces in a run's name as a template.
    processes = [start("name='e{0}'", f"node=n{number}") for number in range(2)]
    outputs = [process.communicate() for process in processes]
    assert [errors for _, errors in outputs] == [""] * 2
    assert sorted(json.loads(out)["verdict"] for out, _ in outputs) == ["baselined", "match"]

    with Server(socket.create_server(("127.0.0.1", 0)), {"PREFECT_SERVER_UI_ENABLED": "false"}) as server:
        server.wait_until_ready()
        out, errors = start("node=bad", "fault.step=2", PREFECT_API_URL=server.api_url).communicate()
        assert (json.loads(out)["verdict"], errors) == ("corrupt", "")

        def read(kind, **filters):
            return httpx.post(f"{server.api_url}/{kind}/filter", json=filters, trust_env=False, timeout=60).json()

        runs = {run["name"]: run for run in read("flow_runs")}
        failed = runs.pop("encoder on bad")
        assert (failed["state_type"], failed["state"]["message"][:36]) == (
            "FAILED",
            "corrupt: First difference at step 2,",
        )
        assert sorted(runs) == [f"e{{0}} on n{number}" for number in range(2)]
        for run in runs.values():
            own = {"flow_runs": {"id": {"any_": [run["id"]]}}}
            tasks = {(task["name"], task["state_type"]) for task in read("task_runs", **own)}
            steps = ("prepare-data", "train", "store-fingerprints", "check-against-baseline", "report")
            assert (run["state_type"], tasks) == ("COMPLETED", {(name, "COMPLETED") for name in steps})
            assert {"verdict", "expectations"} <= {artifact["key"] for artifact in read("artifacts", **own)}
    assert not (tmp_path / "outward").exists(), (tmp_path / "outward").read_text()


def test_a_server_that_does_not_answer_is_named(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        variables = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{unused.getsockname()[1]}/api"}
        done = subprocess.run([*COMMAND, "record"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, "does not answer" in done.stderr, "Traceback" in done.stderr) == (3, True, False)


@pytest.mark.real_start
@pytest.mark.parametrize(
    ("number", "orchestrator"), [(signal.SIGINT, "prefect"), (signal.SIGTERM, "prefect"), (signal.SIGTERM, "none")]
)
def test_a_signal_leaves_no_process_and_an_incomplete_run(tmp_path, number, orchestrator):
    (tmp_path / "scratch").mkdir()
    quirky = ["workload=quirky", "--config-dir", ROOT / "tests" / "flows" / "conf", f"orchestrator={orchestrator}"]
    process = subprocess.Popen(
        [*COMMAND, "record", *quirky],
        cwd=tmp_path,
        env=os.environ | {"QUIRK": "hang", "TMPDIR": str(tmp_path / "scratch")},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not any("about to hang" in path.read_text() for path in tmp_path.glob("scratch/*/rank-0.log")):
        assert process.poll() is None
        time.sleep(0.1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    said = process.communicate(timeout=60)[1]
    (run,) = Store(tmp_path / "trainprint-store").ids("runs")
    assert said == f"trainprint: stored run {run}, which is incomplete after step 2\ntrainprint: interrupted\n"
    assert process.returncode == 128 + number
    assert children and not any(is_alive(child.pid) for child in children)
    assert not list(tmp_path.glob("scratch/trainprint-*"))
