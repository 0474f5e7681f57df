"""Submitting to Slurm and following the job, against small programs that answer as Slurm's own do."""

import os

import pytest

from trainprint.core.errors import UsageError
from trainprint.flows.configure import configure
from trainprint.launch import slurm


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Return a function that puts a shell program first on the PATH. The program notes its arguments in NAME.args."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(slurm, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(slurm, "_LATE_FILES_SECONDS", 0)

    def write(name, body=""):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" > "$0.args"\n{body}\n')
        (tmp_path / name).chmod(0o755)

    for name in ("srun", "squeue", "scancel", "sacct"):
        write(name)
    write("sbatch", "echo Submitted batch job 4711")
    return write


def submit(folder, *more):
    words = ["engine=slurm", "engine.nodes=2", "engine.ranks=4", "engine.partition=gpu", "+engine.sbatch.account=ml"]
    return slurm.SlurmJob(configure([*words, *more]), folder)


def test_the_settings_reach_sbatch_and_a_stop_cancels_the_job(define, tmp_path):
    submit(tmp_path).stop()
    lines = (tmp_path / "submitit" / "4711_submission.sh").read_text().splitlines()
    wanted = ["nodes=2", "ntasks-per-node=2", "partition=gpu", "account=ml", "no-requeue", "time=60"]
    assert {f"#SBATCH --{option}" for option in wanted} <= set(lines)
    assert (tmp_path / "scancel.args").read_text().split() == ["4711"]


def test_a_job_gets_more_cpus_on_request_and_nothing_of_the_job_that_submits_it(define, tmp_path, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_QOS"):
        monkeypatch.setenv(name, "7")
    define("sbatch", 'env | grep "^S.*=7$" | sort > "$0.env"; echo Submitted batch job 4711')
    submit(tmp_path, "+engine.sbatch.cpus_per_task=6").stop()
    assert (tmp_path / "sbatch.env").read_text().split() == ["SBATCH_QOS=7", "SLURM_CONF=7"]
    assert os.environ["SLURM_JOB_ID"] == "7"
    lines = (tmp_path / "submitit" / "4711_submission.sh").read_text().splitlines()
    assert [line for line in lines if "cpus-per-task" in line] == ["#SBATCH --cpus-per-task=6"]


def test_a_job_is_followed_from_the_queue_past_a_silent_controller(define, tmp_path):
    job = submit(tmp_path)
    timed_out = "echo 'slurm_load_jobs error: Socket timed out on send/recv operation' >&2; exit 1"
    for answer, is_queued in [("echo PENDING", True), (timed_out, True), ("echo RUNNING", False), (timed_out, False)]:
        define("squeue", answer)
        assert (job.wait(0), job.is_queued) == (None, is_queued)
    assert "--jobs=4711" in (tmp_path / "squeue.args").read_text().split()


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ("echo NODE_FAIL", "NODE_FAIL"),
        ("true", "GONE"),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", "GONE"),
    ],
)
def test_a_job_that_ends_with_no_trace_of_its_ranks_asks_about_the_folder(define, tmp_path, answer, state):
    define("squeue", answer)
    ending = submit(tmp_path).wait(0)
    assert ending.status == "crashed"
    assert ending.error.startswith(f"ended as {state} (can its nodes see engine.folder")


def test_a_refusal_by_sbatch_is_passed_on(define, tmp_path):
    define("sbatch", "echo 'sbatch: error: invalid partition specified: gpu' >&2; exit 1")
    with pytest.raises(UsageError, match="invalid partition specified: gpu"):
        submit(tmp_path)
