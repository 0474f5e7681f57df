"""The Job in deploy/ under a real API server and Job controller. The test plays the kubelet, with no container."""

import json
import os
import secrets

import pytest

from tests.deployment import TRAINPRINT
from tests.site import eventually
from tests.store.making import add_changed, cli
from tests.support import ROOT, program
from trainprint.core.places import DeviceFault
from trainprint.store.store import Store


@pytest.fixture(scope="module")
def kubectl(host):
    token = secrets.token_hex(16)
    (host.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    host.output(program("openssl"), "genrsa", "-out", "accounts.key", "2048")
    host.start("etcd", program("etcd"), "--data-dir=etcd")
    options = """
        --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --cert-dir=certs
        --endpoint-reconciler-type=none --token-auth-file=tokens.csv --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key --service-account-issuer=test
        --service-cluster-ip-range=192.0.2.0/24
    """
    host.start("apiserver", program("kube-apiserver"), *options.split())
    host.variables["KUBECONFIG"] = str(host.folder / "kubeconfig")

    def kubectl(*words, text=None):
        return host.output(program("kubectl"), f"--cache-dir={host.folder}/cache", *words, text=text)

    server = ["--server=https://127.0.0.1:6443", "--certificate-authority=certs/apiserver.crt"]
    kubectl("config", "set-cluster", "test", *server)
    kubectl("config", "set-credentials", "admin", f"--token={token}")
    kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
    kubectl("config", "use-context", "test")
    eventually(lambda: host.run("kubectl", "get", "--raw=/readyz").returncode == 0, 120)
    controllers = ["--controllers=job,serviceaccount", "--secure-port=0", "--leader-elect=false"]
    host.start("controllers", program("kube-controller-manager"), "--kubeconfig=kubeconfig", *controllers)
    eventually(lambda: kubectl("get", "serviceaccounts", "--output=name"), 120)
    return kubectl


def outcome_of_job(host, kubectl, node, store):
    """Create the Job, and run each pod that it gets. Return the pods' exit codes and why the Job ended."""
    manifest = (ROOT / "deploy/kubernetes-job.yaml").read_text().replace("THE-NODE", node)
    job = kubectl("create", "--validate=strict", "--filename=-", "--output=jsonpath={.metadata.name}", text=manifest)
    codes = []

    def take_a_turn():
        pods = json.loads(kubectl("get", "pods", f"--selector=job-name={job}", "--output=json"))["items"]
        for pod in (pod for pod in pods if pod["status"]["phase"] == "Pending"):
            codes.append(run_container(host, pod["spec"], store))
            ended = {"name": "probe", "state": {"terminated": {"exitCode": codes[-1]}}}
            status = {"phase": "Failed" if codes[-1] else "Succeeded", "containerStatuses": [ended]}
            kubectl(
                "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status})
            )
        conditions = json.loads(kubectl("get", "job", job, "--output=json"))["status"].get("conditions", [])
        return next((each["reason"] for each in conditions if each["type"] in ("Complete", "Failed")), None)

    return codes, eventually(take_a_turn)


def run_container(host, pod, store):
    (container,) = pod["containers"]
    (mount,) = container["volumeMounts"]
    variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "PATH": f"{TRAINPRINT.parent}{os.pathsep}{os.environ['PATH']}"}
    for each in container["env"]:
        field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "").removeprefix("spec.")
        variables[each["name"]] = pod[field] if field else each["value"].replace(mount["mountPath"], store)
    return host.run(*container["command"], **variables).returncode


def test_a_sound_node_completes_and_a_standing_fault_fails_with_no_second_try(host, kubectl):
    store = Store(host.folder / "store")
    assert outcome_of_job(host, kubectl, "gpu-07", store.location) == ([0], "CompletionsReached")
    assert cli(store, "health", "--node", "gpu-07").code == 0
    cli(store, "check", add_changed(store, {"device_fault": DeviceFault("it has an ECC error")}, node="gpu-07").run)
    assert outcome_of_job(host, kubectl, "gpu-07", store.location) == ([1], "PodFailurePolicy")


def test_a_probe_without_a_verdict_is_tried_again_and_never_completes(host, kubectl):
    assert outcome_of_job(host, kubectl, "gpu-08", "/dev/null/store") == ([3, 3, 3], "BackoffLimitExceeded")
