"""The scripts in deploy/ under a real Slurm of one node. The tests share it, and run in order."""

import json
import os
import subprocess

import pytest

from tests.deployment import TRAINPRINT, install
from tests.site import eventually
from tests.store.making import add_run, cli
from tests.support import ROOT, SMALL, program
from trainprint.store.store import Store

# Slurm's name for the node is not its host name.
NODE = "gpu01"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
ProctrackType=proctrack/linuxproc
# The backfill scheduler would show an idle node as planned for a while after a job has waited for it.
SchedulerType=sched/builtin
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
ReturnToService=1
HealthCheckProgram={folder}/etc/slurm-health-check.sh
HealthCheckInterval=2
Epilog={folder}/etc/slurm-epilog.sh
GresTypes=gpu
NodeName={node} NodeHostname=head NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES DefMemPerCPU=1000
"""


@pytest.fixture(scope="module")
def store(host):
    return Store(host.folder / "store")


def deploy(host, **settings):
    # Slurm hands its scripts no environment.
    own = {"TRAINPRINT_USER": "root", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    install(host.folder / "etc", **{"TRAINPRINT_STORE": host.folder / "store"} | own | settings)


@pytest.fixture(scope="module", autouse=True)
def _slurm(host):
    deploy(host)
    (host.folder / "slurm.conf").write_text(CONFIGURATION.format(folder=host.folder, node=NODE))
    (host.folder / "gres.conf").write_text("Name=gpu File=/dev/zero Flags=nvidia_gpu_env\n")
    # Slurm does not hand SLURM_CONF to a health check.
    host.shell("mount --bind . /etc/slurm")
    host.variables["TRAINPRINT_STORE"] = str(host.folder / "store")
    del host.variables["CUDA_VISIBLE_DEVICES"]
    # Slurm resolves no address on a host that has only loopback.
    host.shell("ip link add name eth0 type veth peer name eth1; ip address add 192.0.2.1/24 dev eth0")
    host.output(program("mungekey"), "--create", "--keyfile=/run/munge.key")
    files = [f"--{name}-file=/run/munge.{name}" for name in ("key", "pid", "seed")]
    host.start("munged", program("munged"), "--foreground", "--force", "--socket=/run/munge.socket", *files)
    eventually(lambda: host.run("test", "-S", "/run/munge.socket").returncode == 0, 60)
    host.start("slurmctld", program("slurmctld"), "-D")
    host.start("slurmd", program("slurmd"), "-D", "-N", NODE)
    eventually(lambda: state(host) == "idle none", 120)


def state(host):
    return host.run("sinfo", "--noheader", "--format=%T %E").stdout.strip()


def run_a_job(host, *options):
    """Return the node's state once the job's epilog has ended."""
    host.output("srun", *options, "true")
    eventually(lambda: not host.output("squeue", "--noheader"))
    return state(host)


def health(store):
    return cli(store, "health", "--node", NODE, "--json").json


def test_the_epilog_probes_once_under_slurms_name_for_the_node(host, store):
    assert run_a_job(host) == "idle none"
    assert (health(store)["state"], health(store)["name"]) == ("sound", "probe"), host.shell("cat /run/trainprint/*")
    assert run_a_job(host) == "idle none" and len(store.ids("runs")) == 1


def test_a_drift_drains_nothing(host, store):
    cli(store, "check", add_run(store, node=NODE).run)
    cli(store, "check", add_run(store, node=NODE, bits=1, torch="2").run)
    assert (health(store)["verdict"], run_a_job(host)) == ("drift", "idle none")


@pytest.mark.parametrize("mistake", [{"TRAINPRINT": "false"}, {"TRAINPRINT_STORE": "/dev/null/store"}])
def test_a_broken_installation_or_store_drains_nothing(host, mistake):
    deploy(host, **mistake)
    host.shell("rm /run/trainprint/probed-*")
    assert run_a_job(host) == "idle none"
    deploy(host)


def test_a_job_that_another_job_submits_runs_on_its_own_terms(host):
    job = [TRAINPRINT, "run", *SMALL, "engine=slurm", "engine.ranks=2", "device=cpu", "--json"]
    check = json.loads(host.output("srun", "--mem=6000", *job))
    assert (check["verdict"], check["node"]) == ("baselined", NODE)


def test_a_faulty_gpu_drains_the_node_until_it_is_cleared(host, store):
    stand_ins = ROOT / "tests/fleet/stand_ins"
    library = host.folder / "libnvidia-ml.so.1"
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, stand_ins / "nvml.c"], check=True)
    (host.folder / "gpus").write_text("0 ecc\n")
    path = os.pathsep.join([str(stand_ins), os.environ.get("PYTHONPATH", "")])
    deploy(host, LD_LIBRARY_PATH=host.folder, PYTHONPATH=path, TEST_GPUS=host.folder / "gpus")
    drained = run_a_job(host, "--gpus=1")
    assert drained.startswith("drained trainprint: corrupt") and "ECC" in drained

    # No job runs now, so it is the health check that drains it again.
    host.shell(f"scontrol update NodeName={NODE} State=RESUME")
    eventually(lambda: state(host).startswith("drained trainprint"), 120)
    host.shell(f"scontrol update NodeName={NODE} State=DRAIN Reason=repair")
    host.output(host.folder / "etc/slurm-health-check.sh", SLURMD_NODENAME=NODE)
    assert state(host) == "drained repair"

    assert cli(store, "fleet", "clear", NODE, "--reason", "repaired").code == 0
    host.shell(f"scontrol update NodeName={NODE} State=RESUME")
    assert run_a_job(host) == "idle none"
