import os
import subprocess
import sys
import textwrap

import pandas as pd
import pytest

from tests.forking.routing import TRAINING_VARIABLES
from tests.scripts import kinds
from tests.support import ROOT, Cli, is_alive
from trainprint.store.store import Store

SCRIPTS = ROOT / "tests" / "scripts"
BUGS = ("orchestrator=none", "--", sys.executable, SCRIPTS / "bugs.py")


def results(output):
    return sorted(line for line in output.splitlines() if line.startswith("result "))


def trace_of(cli, run_id, rank=0):
    return pd.read_parquet(cli.store / "traces" / f"{Store(cli.store).run(run_id).ranks[rank].trace}.parquet")


@pytest.mark.real_start
def test_every_kind_of_training_repeats_and_keeps_its_bits(cli):
    command = [sys.executable, SCRIPTS / "kinds.py"]
    bare = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    audit = cli("audit", "--runs", "2", "--", *command)
    assert (audit.code, audit.json["reproducible"], audit.json["remedies"]) == (0, True, []), audit.out
    # The search for unseeded generators and unwritten memory finds nothing, and adds no note.
    assert (audit.json["causes"], audit.json["notes"]) == ([], Store(cli.store).run(audit.json["runs"][0]).notes)
    assert results(audit.err) == results(bare)
    assert len(results(bare)) == len(kinds.KINDS)
    run = Store(cli.store).run(audit.json["runs"][0])
    # One kind steps two optimizers in turn. Skipped and compiled steps count, and super().step() counts once.
    assert run.last_step == kinds.STEPS * (len(kinds.KINDS) + 1)
    assert all(loss is not None and loss < 100 for loss in run.losses)
    assert any("torch.compile" in note for note in run.notes)
    trace = trace_of(cli, run.run)
    assert list(trace[(trace.step == 1) & (trace.kind == "activation")].tensor) == ["0", "1", "2", "3"]
    assert set(trace[trace.kind == "gradient"].step) == set(range(1, run.last_step + 1))
    assert "GPT2LMHeadModel:input_ids" in set(trace[trace.kind == "input"].tensor)


def test_ranks_under_torchrun_keep_their_bits_and_a_fault_is_blamed_on_its_rank(cli):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", SCRIPTS / "ranks.py"]
    bare = subprocess.check_output(command, env=os.environ | TRAINING_VARIABLES, text=True)
    clean = cli("record", "orchestrator=none", "--", *command)
    assert (clean.code, clean.json["last_step"]) == (0, 4), clean.err
    assert results(clean.err) == results(bare) != []
    trace = trace_of(cli, clean.json["run"], rank=1)
    local = trace[trace.kind == "local_gradient"]
    assert set(local[local.step == 2].tensor) == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert set(local[local.step == 4].tensor) == {f"FSDPSequential.{name}" for name in local[local.step == 2].tensor}

    fault = ["fault.step=2", "fault.kind=local_gradient", "fault.rank=1", "fault.tensor=0.weight", "fault.bit=22"]
    assert cli("record", "orchestrator=none", "steps=2", *fault, "--", *command).json["last_step"] == 2
    found = cli("compare", clean.json["run"], "latest").json["divergence"]
    assert (found["step"], found["rank"], found["kind"], found["bit"]) == (2, 1, "local_gradient", 22)


def test_a_resume_that_forgets_the_generator_is_named_as_such(cli, tmp_path):
    script = ("--", sys.executable, SCRIPTS / "resuming.py")
    unbroken = cli("record", "orchestrator=none", *script, "save", tmp_path / "saved.pt").json["run"]
    cli("record", "orchestrator=none", "first_step=51", *script, "resume", tmp_path / "saved.pt")
    result = cli("compare", unbroken, "latest").json
    assert (result["origin"], result["divergence"]["step"], result["divergence"]["tensor"]) == ("generator", 51, "1")
    assert "weights agree, but the generator state does not" in result["reason"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with a baseline of `python -m train`."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "helpers.py").write_text("def squash(values):\n    return values.tanh()\n")
    (folder / "labels.txt").write_text("1 2 3 4")
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("import os\nos.environ['CHAINED'] = 'yes'\n")
    (folder / "train.py").write_text(
        textwrap.dedent("""
        import os, pathlib, sys, torch, helpers
        assert os.environ["CHAINED"] and not os.listdir(sys.argv[1])
        pathlib.Path(sys.argv[1], "checkpoint").write_text("mine")
        labels = torch.tensor([float(word) for word in open("labels.txt").read().split()])
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            (helpers.squash(model(torch.randn(4, 3)))[:, 0] - labels).square().mean().backward()
            optimizer.step()
        """)
    )
    cli = Cli(folder / "store")

    def run(*words, **variables):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            for name, value in (variables or {"CHAINED": "not tested"}).items():
                patch.setenv(name, value)
            script = ("--", sys.executable, "-B", "-m", "train", "{run_dir}")
            return cli(*words, "orchestrator=none", "steps=3", "name=mine", *script)

    # Only this run has the user's sitecustomize, which needs a real start.
    first = run("run", PYTHONPATH=str(folder / "site"))
    assert (first.json["verdict"], "a second time" in first.err) == ("baselined", True), first.out
    return folder, cli, run


def test_a_script_is_a_workload_like_any_other(project):
    _, cli, run = project
    assert run("run").json["verdict"] == "match"
    assert Store(cli.store).find_run("mine@latest").last_step == 3
    faulty = run("run", "fault.step=3", "fault.kind=weight", "fault.index=[0,2]", "fault.bit=9").json
    assert (faulty["verdict"], faulty["recurrence"]) == ("corrupt", "transient")
    assert [faulty["divergence"][name] for name in ("step", "tensor", "index", "bit")] == [3, "weight", [0, 2], 9]


@pytest.mark.parametrize(
    ("name", "old", "new", "field"),
    [("helpers.py", "tanh", "sinh", "module:helpers"), ("labels.txt", "4", "5", "data")],
)
def test_an_edit_to_code_or_data_is_drift(project, name, old, new, field):
    folder, cli, run = project
    original = (folder / name).read_text()
    (folder / name).write_text(original.replace(old, new))
    os.utime(folder / name, (1, 1))
    try:
        edited = run("record").json["run"]
    finally:
        (folder / name).write_text(original)
        os.utime(folder / name, (1, 1))
    verdict = cli("check", edited, "check.allow_drift=true", "check.drift_rtol=1000")
    assert (verdict.code, verdict.json["verdict"], list(verdict.json["changes"])) == (1, "drift", [field])
    assert verdict.json["divergence"]["kind"] == "loss"


@pytest.mark.parametrize(
    ("how", "words"),
    [("raise", "ZeroDivisionError"), ("abort", "killed by signal 6"), ("leave", "left without ending its trace")],
)
def test_a_script_that_breaks_off_is_inconclusive_with_its_output(cli, monkeypatch, how, words):
    monkeypatch.setenv("BREAK", how)
    result = cli("run", *BUGS)
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert words in result.json["reason"]
    assert "step 2" in result.err
    store = Store(cli.store)
    assert store.find_run("latest").last_step == 2
    assert "step 2" in "".join(store.logs(result.json["run"]).values())
    assert cli("baseline", "promote", "latest").code == 2


def test_a_script_that_takes_no_step_is_inconclusive(cli):
    result = cli("run", "orchestrator=none", "--", sys.executable, "-c", "print('[bold]hello')")
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert "no training step" in result.json["reason"]
    assert "[bold]hello" in result.err
    assert cli("audit", "--", sys.executable, "-c", "pass").code == 3


def test_a_hung_script_is_stopped_with_all_that_it_started(cli):
    program = "import subprocess, time; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    program += "; time.sleep(600)"
    result = cli("run", "orchestrator=none", "timeout=3", "--", sys.executable, "-c", program)
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert "took no step for 3 s" in result.json["reason"]
    assert not is_alive(int(result.err.split()[0]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-program"], "cannot start 'no-such-program'"),
        (["precision=bf16", "--", "x"], "A script decides"),
    ],
)
def test_bad_usage_with_a_script(cli, words, message):
    result = cli("run", "orchestrator=none", *words)
    assert (result.code, message in result.err) == (2, True)
