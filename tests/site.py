"""A real Prefect server and its workers, on loopback."""

import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.forking.routing import REAL_START
from tests.support import COMMAND

PASSWORD = "pw-5f1c"


class Site:
    """Starts `trainprint` commands in one folder, and talks to the server that one of them runs."""

    def __init__(self, folder):
        self.folder, self.processes, self.alerts = folder, {}, []
        self.variables = os.environ | {
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_API_AUTH_STRING": f"me:{PASSWORD}",
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }

    def start(self, name, *words):
        with open(self.folder / f"{name}.out", "w") as out, open(self.folder / f"{name}.err", "w") as err:
            command = [*COMMAND, *words, "--json"]
            # A test looks at the server's child processes, and a stand-in has none.
            variables = self.variables | ({REAL_START: "1"} if words[0] == "server" else {})
            self.processes[name] = subprocess.Popen(command, cwd=self.folder, env=variables, stdout=out, stderr=err)

    def stop(self):
        for process in reversed(self.processes.values()):
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()

    def greeting(self, name):
        def read():
            assert self.processes[name].poll() is None, (self.folder / f"{name}.err").read_text()
            text = (self.folder / f"{name}.out").read_text()
            return text.endswith("}\n") and json.loads(text)

        return eventually(read)

    def __call__(self, command, subcommand, *words, **variables):
        done = subprocess.run(
            [*COMMAND, command, subcommand, "--json", *words],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    def post(self, path, body=None, **options):
        url, options = f"{self.variables['PREFECT_API_URL']}/{path}", {"auth": ("me", PASSWORD)} | options
        return httpx.post(url, json=body or {}, trust_env=False, timeout=120, **options)

    def read(self, kind, **filters):
        return self.post(f"{kind}/filter", filters).json()

    def finished(self, created):
        assert created.is_success, created.text
        own = {"id": {"any_": [created.json()["id"]]}, "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
        return eventually(lambda: self.read("flow_runs", flow_runs=own))[0]

    def log(self, run):
        own = {"flow_run_id": {"any_": [run["id"]]}}
        return [line["message"] for line in eventually(lambda: self.read("logs", logs=own))]

    def alert(self, words):
        return eventually(lambda: next((alert for alert in self.alerts if words in alert["reason"]), None))


@contextmanager
def webhook(alerts, status=204):
    """Yield the URL of a webhook that adds what it receives to `alerts`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def eventually(find, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found
