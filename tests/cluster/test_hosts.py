"""Jobs that cross a network, with a store on S3. The tests share the hosts, and run in order."""

import configparser
import json
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cluster.hosts import ADDRESSES, Host
from tests.deployment import TRAINPRINT, install
from tests.site import eventually
from tests.store.conftest import KEYS, remove_sockets, weed_command
from tests.support import SMALL, program

# Each test host has only this interface, and loopback.
INTERFACE = {"GLOO_SOCKET_IFNAME": "eth0"}
# Long enough for a link to be cut in the middle.
JOB = (*(word for word in SMALL if not word.startswith(("orchestrator", "steps"))), "steps=400", "device=cpu")
CREATE_BUCKET = """
import sys, botocore.session
botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=sys.argv[1]).create_bucket(Bucket="bucket")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        site = SimpleNamespace(**{name: stack.enter_context(Host(name, folder)) for name in ("switch", *ADDRESSES)})
        site.switch.shell("ip link add name bridge0 type bridge; ip link set bridge0 up")
        command, ports = weed_command(program("weed"), site.head.folder, ADDRESSES["head"])
        stack.callback(remove_sockets, ports)
        endpoint = f"http://{ADDRESSES['head']}:{ports['-s3.port']}"
        site.store = f"s3://bucket/store?endpoint_override={endpoint}&region=us-east-1"
        for host in (getattr(site, name) for name in ADDRESSES):
            host.plug_into(site.switch)
            host.variables |= KEYS | {"TRAINPRINT_STORE": site.store, "AWS_EC2_METADATA_DISABLED": "true"}
            host.variables |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        site.head.start("weed", *command, HOME=str(site.head.folder))
        eventually(lambda: site.n1.run(sys.executable, "-c", CREATE_BUCKET, endpoint).returncode == 0, 120)
        yield site


def trainprint(host, *words, **variables):
    done = host.run(TRAINPRINT, *words, "--json", **variables)
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def result(host, process):
    """Wait for a command that was started as `job`, and return its JSON."""
    process.wait(900)
    assert "Traceback" not in host.read("job.err"), host.read("job.err")
    return json.loads(host.read("job.out"))


@contextmanager
def cut_off_while_training(site, host):
    """Once the host has recorded some steps, drop its packets in silence, as a dead switch port does."""
    eventually(lambda: any(spool.stat().st_size > 50_000 for spool in (host.folder / "tmp").glob("*/*.spool")))
    site.switch.shell(f"ip link set dev {host.name} nomaster")
    try:
        yield
    finally:
        site.switch.shell(f"ip link set dev {host.name} master bridge0")


def start_ddp(site, *words, **variables):
    job = ("run", *JOB, "orchestrator=none", "engine=ddp", "engine.nodes=2", "engine.rendezvous=n1:29400", "--json")
    return [
        (host, host.start("job", TRAINPRINT, *job, *words, f"engine.node_rank={number}", **variables))
        for number, host in enumerate((site.n1, site.n2))
    ]


def test_two_hosts_give_the_bits_of_two_ranks_on_one(site):
    assert trainprint(site.n3, "run", *JOB, "orchestrator=none", "engine.ranks=2")["verdict"] == "baselined"
    first, second = (result(*each) for each in start_ddp(site, **INTERFACE))
    assert (first["verdict"], first["hosts"]) == ("match", ["n1", "n2"]) and second == first


def test_a_host_name_on_loopback_is_explained(site):
    for each in start_ddp(site):
        assert "set GLOO_SOCKET_IFNAME" in result(*each)["reason"]


def test_open_mpi_takes_the_networks_variables_to_the_other_host(site):
    path = os.pathsep.join([str(Path(program("ompi_info")).parent), os.environ["PATH"]])
    # In place of ssh, which also starts its command with next to no environment.
    os.mkfifo(commands := site.n2.folder / "commands")
    site.n2.start("remote-shell", "env", "-i", f"PATH={path}", f"HOME={site.n2.folder}", "sh", commands)
    (agent := site.n1.folder / "agent").write_text(f'#!/bin/sh\nshift\nprintf "%s\\n" "$*" > {commands}\n')
    agent.chmod(0o755)
    (site.n1.folder / "hostfile").write_text("n1 slots=1\nn2 slots=1\n")
    variables = dict.fromkeys(("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"), str(agent))
    variables |= dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    job = ("run", *JOB, "orchestrator=none", "engine=mpi", "engine.hostfile=hostfile")
    check = trainprint(site.n1, *job, PATH=path, **variables, **INTERFACE)
    assert (check["verdict"], check["hosts"]) == ("match", ["n1", "n2"]), check["reason"]


def test_a_host_that_is_cut_off_is_named_and_the_steps_so_far_are_kept(site):
    leader, follower = start_ddp(site, "timeout=20", **INTERFACE)
    with cut_off_while_training(site, site.n2):
        check = result(*leader)
    assert (check["verdict"], check["suspects"], result(*follower)["exit_code"]) == ("inconclusive", ["n2"], 3)
    assert "rank 1 on n2" in check["reason"]
    assert 0 < trainprint(site.head, "show", check["run"])["last_step"] < 400
    assert trainprint(site.n2, "health")["state"] == "unknown"
    assert [result(*each)["verdict"] for each in start_ddp(site, **INTERFACE)] == ["match", "match"]
    assert trainprint(site.n2, "health")["state"] == "sound" and trainprint(site.head, "verify")["ok"]


def start_postgresql(host):
    """It refuses to run as root, and another user cannot enter the test's folder."""
    host.shell(f"install -d -o nobody /run/postgresql; echo {KEYS['AWS_SECRET_ACCESS_KEY']} > /run/password")
    as_nobody = ("runuser", "--user=nobody", "--", "env", "--chdir=/")
    options = ("--username=trainprint", "--pwfile=/run/password", "--auth=scram-sha-256")
    host.output(*as_nobody, program("initdb"), "-D", "/run/postgresql/data", *options)
    host.start("postgres", *as_nobody, program("postgres"), "-D", "/run/postgresql/data", "-k", "/run/postgresql")
    eventually(lambda: host.run(program("pg_isready"), "--host=localhost").returncode == 0, 120)


def start_unit(host, etc, name):
    """Run a unit's command with the variables of its files, as systemd would."""
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(etc / f"trainprint-{name}.service")
    command = unit["Service"]["ExecStart"].replace("%l", host.name)
    process = host.start(name, "sh", "-ac", f". {etc}/environment; . {etc}/secrets; exec {command}")
    eventually(lambda: process.poll() is not None or "Ctrl-C" in " ".join(host.read(f"{name}.out").split()))
    assert process.poll() is None, host.read(f"{name}.err")
    return process


@pytest.fixture(scope="module")
def fleet(site):
    """Start the server and three workers, and return the words and variables of a `fleet run` on a store of its own."""
    start_postgresql(site.head)
    store, login = site.store.replace("/store?", "/fleet?"), "ops:a-long-password"
    database = "--host 0.0.0.0 --database postgresql://trainprint@localhost/postgres"
    etc = install(site.head.folder / "etc", TRAINPRINT_STORE=store, SERVER_ARGUMENTS=database)
    (etc / "secrets").write_text(f"PREFECT_API_AUTH_STRING={login}\nPGPASSWORD={KEYS['AWS_SECRET_ACCESS_KEY']}\n")
    start_unit(site.head, etc, "server")
    workers = {host.name: start_unit(host, etc, "worker") for host in (site.n1, site.n2, site.n3)}
    for host in (site.head, site.n3):
        host.variables |= {"TRAINPRINT_STORE": store, "PREFECT_API_AUTH_STRING": login}
    # Three trainings share the cores, so their speed says nothing.
    return SimpleNamespace(words=("fleet", "run", *JOB, "check.max_slowdown=1000"), etc=etc, workers=workers)


def verdicts(document):
    return {row["node"]: row["verdict"] for row in document["nodes"]}


def test_a_fleet_passes_and_its_server_keeps_to_postgresql(site, fleet):
    assert verdicts(trainprint(site.head, *fleet.words)) == dict.fromkeys(fleet.workers, "baselined")
    query = ("psql", "-At", "postgresql://trainprint@localhost/postgres", "-c", "select name from worker")
    assert set(site.head.output(*query, PGPASSWORD=KEYS["AWS_SECRET_ACCESS_KEY"]).split()) == {*fleet.workers, "server"}


def test_a_worker_that_is_cut_off_is_inconclusive_alone_and_its_run_is_kept(site, fleet):
    process = site.head.start("job", TRAINPRINT, *fleet.words, "--json")
    with cut_off_while_training(site, site.n3):
        document = result(site.head, process)
        archive = eventually(lambda: next(site.head.folder.parent.glob("*/trainprint-run-*.zip"), None), 900)
    assert (verdicts(document), document["drain"]) == ({"n1": "match", "n2": "match", "n3": "inconclusive"}, [])
    assert trainprint(site.n3, "health")["state"] == "unknown"
    (run,) = trainprint(site.n3, "import", archive)["runs"]
    assert trainprint(site.n3, "check", run)["verdict"] == "match"

    if fleet.workers["n3"].poll() is not None:
        start_unit(site.n3, fleet.etc, "worker")
    eventually(lambda: verdicts(trainprint(site.head, *fleet.words)) == dict.fromkeys(fleet.workers, "match"))
    assert trainprint(site.n3, "health")["state"] == "sound" and trainprint(site.head, "verify")["ok"]
