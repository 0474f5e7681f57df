"""A real server, three real workers and a webhook, on loopback. The tests share them, and run in order."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from websockets.sync.client import connect

from tests.browser import chromium
from tests.site import PASSWORD, Site, eventually, webhook
from tests.support import SMALL, is_alive
from trainprint.store.store import Store

HOOK_SECRET = "hook-9a7e"
# Three trainings share the cores with whatever else runs, so their speed says nothing.
JOB = (*(word for word in SMALL if not word.startswith("orchestrator")), "check.max_slowdown=1000")
SCRIPT = """
import torch
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


def verdicts(document):
    return {row["node"]: row["verdict"] for row in document["nodes"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    with webhook(site.alerts) as url:
        try:
            site.start("server", "server", "--port", "0", f"alert.webhook={url}/{HOOK_SECRET}")
            site.variables["PREFECT_API_URL"] = site.greeting("server")["api_url"]
            for node in ("n1", "n2", "n3"):
                site.start(node, "worker", f"node={node}")
            assert [site.greeting(node)["node"] for node in ("n1", "n2", "n3")] == ["n1", "n2", "n3"]
            yield site
        finally:
            site.stop()


def test_the_server_wants_its_auth_string_and_no_foreign_origin(site):
    own = site.variables["PREFECT_API_URL"].removesuffix("/api")
    assert site.post("flows/filter", auth=None).status_code == 401
    assert site.post("flows/filter", headers={"Origin": "http://elsewhere.test"}).status_code == 403
    assert site.post("flows/filter", headers={"Origin": own}).status_code == 200
    assert "auth string" in site("schedule", "list", PREFECT_API_AUTH_STRING="me:wrong")["error"]


def test_a_clean_fleet_passes_on_a_users_script(site):
    (site.folder / "train.py").write_text(SCRIPT)
    document = site("fleet", "run", JOB[-1], "--", sys.executable, "train.py")
    assert (document["exit_code"], verdicts(document)) == (0, dict.fromkeys(["n1", "n2", "n3"], "baselined"))


def test_a_planted_flip_names_one_node_which_alone_runs_again_and_the_webhook_hears(site):
    document = site("fleet", "run", *JOB, "fault.step=3", "fault.bit=5", "fault.node=n2")
    assert verdicts(document) == {"n1": "baselined", "n2": "corrupt", "n3": "baselined"}
    bad = document["nodes"][0]
    assert (bad["recurrence"], bad["divergence"]["step"], bad["divergence"]["bit"]) == ("transient", 3, 5)
    store = Store(site.folder / "trainprint-store")
    assert [run.node for run in map(store.run, store.ids("runs")) if run.rerun_of] == ["n2"]
    assert (site.alert("Drain n2")["drain"], len(site.alerts)) == (["n2"], 1)

    runs = {run["name"]: run for run in site.read("flow_runs")}
    assert {"encoder on n1", "rerun of encoder on n2"} <= runs.keys()
    whole = runs["encoder on the fleet"]
    assert (whole["state_type"], whole["state"]["message"]) == ("FAILED", f"corrupt: {document['reason']}")
    artifacts = site.read("artifacts", flow_runs={"id": {"any_": [whole["id"]]}})
    assert sorted(artifact["key"] for artifact in artifacts) == ["fleet-verdict", "loss", "loss"]
    assert (whole["state_name"], runs["encoder on n1"]["state_name"]) == ("Corrupt (drill)", "Recorded")
    page = site.alert("Drain n2")["page"]
    assert site.log(whole) == [f"CORRUPT: {document['reason']}\nNext: Drain n2 (a drill).\nReport: {page}"]
    assert "Drain 1 (a drill)" in httpx.get(page, auth=("me", PASSWORD), trust_env=False, timeout=120).text


def test_a_schedule_probes_a_fleet_with_no_baseline(site):
    drill = ("fault.step=1", "fault.node=n1", "fault.bit=7")
    words = ("probing", "workload=probe", "workload.seconds=0", *drill, "schedule.cron='0 3 1 1 *'")
    assert site("schedule", "apply", *words, "--nodes", "n[1-2]")["outcome"] == "created"
    (deployment,) = site.read("deployments", deployments={"name": {"any_": ["probing"]}})
    message = site.finished(site.post(f"deployments/{deployment['id']}/create_flow_run"))["state"]["message"]
    assert "1 corrupt, 1 match" in message and "Only bit 7 is wrong" in message
    assert site.alert("Drain n1")["drill"]
    assert site("schedule", "remove", "probing")["outcome"] == "removed"


def test_a_killed_worker_and_an_unknown_node_are_inconclusive_by_the_deadline(site):
    site.processes["n3"].kill()
    site.processes["n3"].wait()
    document = site("fleet", "run", *JOB, "--nodes", "n[3-4]", "fleet.deadline=2s")
    assert (document["exit_code"], verdicts(document)) == (3, {"n3": "inconclusive", "n4": "inconclusive"})
    assert not site.read("flow_runs", flow_runs={"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}})


def test_a_node_that_lacks_the_store_says_so_and_makes_none(site):
    run = next(run for run in site.read("flow_runs") if run["name"] == "encoder on n1")
    order = {"parameters": run["parameters"] | {"store": str(site.folder / "unmounted")}, "work_queue_name": "node-n1"}
    state = site.finished(site.post(f"deployments/{run['deployment_id']}/create_flow_run", order))["state"]
    assert (state["type"], "cannot reach the store" in state["message"]) == ("FAILED", True)
    assert not (site.folder / "unmounted").exists()
    order = {"parameters": run["parameters"], "work_queue_name": "node-n2"}
    state = site.finished(site.post(f"deployments/{run['deployment_id']}/create_flow_run", order))["state"]
    assert "runs on 'n2', so it cannot be stored as a run of 'n1'" in state["message"]


def test_a_fleets_schedule_fires_and_alerts(site):
    words = ("often", *JOB, "schedule.interval=10s", "--nodes", "n5")
    assert site("schedule", "apply", *words)["outcome"] == "created"
    assert site.alert("n5: No worker")["schedule"] == "often"
    assert site("schedule", "remove", "often")["outcome"] == "removed"


def test_applying_twice_changes_nothing_and_silence_alerts(site):
    words = ("quiet", *JOB, "schedule.interval=10s", "schedule.grace=1s", "node=n3")

    def state():
        # A worker's polls update the deployment that it serves.
        own = site.read("deployments", deployments={"name": {"any_": ["quiet"]}})
        return [(each["id"], each["updated"]) for each in (*own, *site.read("automations"))]

    assert site("schedule", "apply", *words)["outcome"] == "created"
    before = state()
    assert (site("schedule", "apply", *words)["outcome"], state()) == ("unchanged", before)
    assert site.alert("has given no verdict")["schedule"] == "quiet"


def test_a_machines_schedule_has_a_typed_form_and_reaches_a_verdict(site):
    assert site("schedule", "apply", "nightly", *JOB, "node=n1", "schedule.timezone=Asia/Tokyo")["outcome"] == "created"
    listed = {each["name"]: each["when"] for each in site("schedule", "list")}
    assert listed == {"nightly": "0 3 * * * (Asia/Tokyo)", "quiet": "every 0:00:10"}
    (deployment,) = site.read("deployments", deployments={"name": {"any_": ["nightly"]}})
    start = f"deployments/{deployment['id']}/create_flow_run"
    assert site.post(start, {"parameters": {"job": deployment["parameters"]["job"] | {"steps": "many"}}}).is_error
    run = site.finished(site.post(start, {"parameters": {"node": ""}}))
    assert (run["name"], run["state_type"], run["state"]["message"][:6]) == ("encoder on n1", "COMPLETED", "match:")
    assert (run["state_name"], [line[:21] for line in site.log(run)]) == ("Match", ["MATCH: encoder on n1."])


def test_a_mistake_in_the_form_is_refused_with_no_traceback_and_no_failed_verdict(site):
    (deployment,) = site.read("deployments", deployments={"name": {"any_": ["nightly"]}})
    start, job = f"deployments/{deployment['id']}/create_flow_run", deployment["parameters"]["job"]
    typo = {"parameters": {"job": job | {"overrides": ["stpes=3"]}}}
    assert "Did you mean 'steps'" in site.post(start, typo).json()["detail"]
    assert site.post(start, typo, auth=None).status_code == 401
    for fields, words in (
        ({"store": str(site.folder / "mistyped")}, "there is no store at"),
        ({"overrides": ["data.train=absent.tsv"]}, "absent.tsv: No such file"),
    ):
        run = site.finished(site.post(start, {"name": "typed by me", "parameters": {"job": job | fields}}))
        (line,) = site.log(run)
        assert (run["name"], run["state_name"], words in line) == ("typed by me", "Refused", True)
    assert not (site.folder / "mistyped").exists()
    failed = {"event": {"name": ["trainprint.verdict.failed"]}}
    events = site.post("events/filter", {"filter": failed}).json()["events"]
    assert events and "nightly" not in {event["payload"]["schedule"] for event in events}


def test_prefects_ui_offers_the_workloads_and_leads_to_the_report(site):
    (deployment,) = site.read("deployments", deployments={"name": {"any_": ["nightly"]}})
    artifacts = {each["key"]: each["id"] for each in site.read("artifacts", sort="CREATED_DESC")[::-1]}
    url = site.variables["PREFECT_API_URL"].removesuffix("/api")
    with chromium() as browser:
        page = browser.new_page(base_url=url, http_credentials={"username": "me", "password": PASSWORD})
        page.set_default_timeout(120_000)
        page.goto(f"/v2/deployments/deployment/{deployment['id']}/run")
        page.locator("input[type=password]").fill(f"me:{PASSWORD}")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Select Workload").click()
        page.get_by_role("option", name="gpt2-small").click()
        page.get_by_label("Node").last.fill("n2")
        page.get_by_role("button", name="Submit").click()
        page.get_by_text("cannot be stored as a run of 'n2'").first.wait_for()
        page.goto(f"/v2/artifacts/artifact/{artifacts['loss']}")
        page.locator("svg .plot path").first.wait_for(state="attached")
        assert "base64" not in page.inner_text("body")
        page.goto(f"/v2/artifacts/artifact/{artifacts['verdict']}")
        with page.expect_navigation(url="**/trainprint/**"):
            page.get_by_role("link", name="Open the report").click()
        assert (page.inner_text("h1"), page.inner_text(".subject")) == ("MATCH", "encoder on n1")


def test_an_idle_poll_needs_the_password_and_keeps_its_queue_ready(site):
    path, due = "work_pools/trainprint-nodes/get_scheduled_flow_runs", datetime.now(UTC).isoformat()
    poll = {"work_queue_names": ["node-never-joined"], "scheduled_before": due}
    assert site.post(path, poll).json() == []
    assert [site.post(path, poll, auth=auth).status_code for auth in (None, ("me", "wrong"))] == [401, 401]
    for wrong in ({"work_queue_names": [["a"]]}, {"work_queue_names": 7}, {"scheduled_before": "soon"}):
        assert site.post(path, poll | wrong).status_code == 422
    # n2 has had no job for a long while, so Prefect has seen none of its polls.
    (queue,) = site.post("work_queues/filter", {"work_queues": {"name": {"any_": ["node-n2"]}}}).json()
    assert queue["status"] == "READY"
    assert datetime.fromisoformat(queue["last_polled"]) > datetime.fromisoformat(due) - timedelta(seconds=45)


def test_idle_workers_go_on_beating_and_a_killed_one_does_not(site):
    def have_beaten_since_n3():
        workers = site.post("work_pools/trainprint-nodes/workers/filter").json()
        beats = {worker["name"]: datetime.fromisoformat(worker["last_heartbeat_time"]) for worker in workers}
        return min(beats["n1"], beats["n2"]) > beats["n3"] + timedelta(seconds=20)

    assert eventually(have_beaten_since_n3, 100)


def test_the_websockets_of_many_workers_do_not_stop_the_server(site):
    url = site.variables["PREFECT_API_URL"].replace("http", "ws", 1) + "/events/in"
    with ExitStack() as held:
        for _ in range(110):
            socket = held.enter_context(connect(url, subprotocols=["prefect"], proxy=None, open_timeout=60))
            socket.send(json.dumps({"type": "auth", "token": f"me:{PASSWORD}"}))
            assert json.loads(socket.recv(60))["type"] == "auth_success"
        assert site.post("flows/filter").status_code == 200


def test_submit_makes_one_run_each_time_while_others_write(site):
    (deployment,) = site.read("deployments", deployments={"name": {"any_": ["record"]}})
    with ThreadPoolExecutor(8) as pool:
        # The queue is new, as when a node gets its first job, and no worker takes from it.
        order = {"work_queue_name": "node-absent", "name": "submitted"}
        answers = pool.map(lambda _: site.post(f"deployments/{deployment['id']}/create_flow_run", order), range(16))
        assert [answer.status_code for answer in answers] == [201] * 16
    assert len(site.read("flow_runs", flow_runs={"name": {"any_": ["submitted"]}})) == 16


def test_a_job_that_is_starting_outlasts_a_restart_of_the_server_or_of_its_worker(site):
    model = next(run for run in site.read("flow_runs") if run["parameters"].get("settings", {}).get("node") == "n1")
    port = urlsplit(site.variables["PREFECT_API_URL"]).port

    def start_job(node):
        order = {"parameters": model["parameters"] | {"store": "unmounted"}, "work_queue_name": f"node-{node}"}
        return site.post(f"deployments/{model['deployment_id']}/create_flow_run", order)

    # n3's worker was killed. It is as if it had just taken this job.
    left = start_job("n3")
    site.post(f"flow_runs/{left.json()['id']}/set_state", {"state": {"type": "PENDING"}})
    starting = start_job("n1")
    eventually(
        lambda: site.read("flow_runs", flow_runs={"id": {"any_": [starting.json()["id"]]}})[0]["infrastructure_pid"]
    )
    site.processes["server"].terminate()
    site.processes["server"].wait(120)
    site.start("server", "server", "--port", str(port))
    site.greeting("server")
    site.start("n3", "worker", "node=n3")
    for job in (starting, left):
        assert "cannot reach the store" in site.finished(job)["state"]["message"]
    site.processes["n3"].terminate()


def test_no_secret_was_kept_and_a_stop_leaves_no_process(site):
    shown = json.dumps([site.read(kind) for kind in ("flow_runs", "deployments", "logs", "artifacts", "automations")])
    assert PASSWORD not in shown and HOOK_SECRET not in shown
    (nightly,) = site.read("deployments", deployments={"name": {"any_": ["nightly"]}})
    assert site.post(f"deployments/{nightly['id']}/pause_deployment").is_success
    children = psutil.Process(site.processes["server"].pid).children(recursive=True)
    for name in ("n1", "n2", "server"):
        site.processes[name].terminate()
        assert site.processes[name].wait(120) == 0
    assert children and eventually(lambda: not any(is_alive(child.pid) for child in children), 30)
    for path in site.folder.rglob("*"):
        if path.is_file() and "ui" not in path.relative_to(site.folder).parts:
            assert PASSWORD.encode() not in (content := path.read_bytes()) and HOOK_SECRET.encode() not in content, path


def test_serving_a_schedule_that_was_turned_off_leaves_it_off_and_applying_turns_it_on(site):
    words = ("nightly", *JOB, "node=n1", "seed=7")
    site.start("again", "schedule", "serve", *words, "--port", "0")
    site.variables["PREFECT_API_URL"] = site.greeting("again")["api_url"]
    nightly = next(each for each in site("schedule", "list") if each["name"] == "nightly")
    assert (nightly["paused"], nightly["job"]["seed"]) == (True, 7)
    assert "stays off" in (site.folder / "again.err").read_text()
    site("schedule", "apply", *words)
    assert not any(each["paused"] for each in site("schedule", "list"))
