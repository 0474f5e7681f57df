"""Several commands that are one job, and share nothing but the store."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.launch.jobs import TROUBLED, recorded
from tests.support import COMMAND, program
from trainprint.core.allocation import find_allocation
from trainprint.core.errors import EvidenceError, UsageError
from trainprint.launch.rendezvous import Rendezvous
from trainprint.store.store import Store

FLIP = ("fault.step=2", "fault.rank=1", "fault.kind=local_gradient")

TORCHRUN = "import sys; from trainprint.launch.torchrun import torchrun; torchrun(sys.argv[1:])"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_all(cli, tasks):
    """Each task is its words and its variables. Returns each one's exit status and output."""
    processes = [
        subprocess.Popen(
            [*COMMAND, *words, *TROUBLED, "--json", "--store", cli.store],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        for words, variables in tasks
    ]
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert not Store(cli.store).files.walk("meetings")
    return [process.returncode for process in processes], outputs


def srun_variables(task):
    return {"SLURM_PROCID": str(task), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


def test_tasks_on_two_nodes_give_one_verdict_with_a_rerun_and_all_exit_with_it(cli, forked):
    forked("a", "b")
    assert cli("run", *TROUBLED, "engine=ddp").json["verdict"] == "baselined"
    tasks = [(["run", "engine=ddp", f"node={node}", *FLIP], srun_variables(task)) for task, node in enumerate("ab")]
    codes, (first, second) = run_all(cli, tasks)
    check = json.loads(first)
    assert (codes, second) == ([1, 1], "")
    assert (check["verdict"], check["recurrence"], check["node"]) == ("corrupt", "transient", "b")
    assert [len(Store(cli.store).ids(folder)) for folder in ("runs", "checks")] == [4, 2]


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_the_tasks_of_a_real_launcher_make_one_run(cli, forked, launcher):
    expected = recorded(cli, *TROUBLED, "engine=ddp")
    if launcher == "mpirun":
        start = [program("mpirun"), "-n", "2", *COMMAND]
    else:
        start = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2", "-m", "trainprint"]
    command = [*start, "record", *TROUBLED, "engine=mpi", "--json", "--store", cli.store]
    done = subprocess.run(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, timeout=300, check=True)
    assert json.loads(done.stdout)["fingerprint"] == expected.fingerprint
    assert len(Store(cli.store).ids("runs")) == 2


def test_a_crash_on_another_host_of_a_rendezvous_is_named_with_its_log(cli):
    engine = ["engine=ddp", "engine.nodes=2", f"engine.rendezvous=127.0.0.1:{free_port()}"]
    tasks = [(["record", *engine, f"engine.node_rank={n}", f"node=n{n}"], {"TROUBLE": "raise"}) for n in range(2)]
    codes, outputs = run_all(cli, tasks)
    assert codes == [3, 3] and outputs[0] == outputs[1]
    run = json.loads(outputs[0])
    assert run["error"] == "rank 1 on n1: ValueError: the planted error"
    assert any("_make_trouble" in text for text in Store(cli.store).logs(run["run"]).values())


def test_an_allocation_of_another_size_is_refused(cli, monkeypatch):
    for name, value in srun_variables(0).items():
        monkeypatch.setenv(name, value)
    result = cli("record", *TROUBLED, "engine.ranks=3")
    assert result.code == 2 and "srun started 2 tasks" in result.err


def test_a_batch_script_is_no_allocation_to_join(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert find_allocation() is None


def test_a_rendezvous_passes_over_what_a_killed_one_left_and_refuses_unlike_tasks(tmp_path):
    files = Store(tmp_path).files
    killed = Rendezvous(files, "job", 0, 2)
    with pytest.raises(EvidenceError, match="task 1 of 2 did not join"):
        killed.open("same", 0.1)
    killed._is_over.set()
    with pytest.raises(EvidenceError, match="task 0 of 2 did not join"):
        Rendezvous(files, "job", 1, 2).open("same", 0.3)

    def attend(task, workload):
        rendezvous = Rendezvous(files, "job", task, 2)
        try:
            return rendezvous.open(workload, 60)
        except UsageError as error:
            return str(error)
        finally:
            rendezvous.close(cleanly=True)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(attend, (0, 1), ("same", "same"))) == [[socket.gethostname()] * 2] * 2
        assert all("other settings" in answer for answer in pool.map(attend, (0, 1), ("same", "other")))
    assert not files.walk("meetings")
