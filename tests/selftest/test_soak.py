"""`duration`, with real processes."""

import math
import os
from contextlib import closing, contextmanager
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import Cli
from trainprint.core.errors import UsageError
from trainprint.flows.configure import configure
from trainprint.jobs import soak
from trainprint.jobs.fault_rate import rate
from trainprint.launch import repeats
from trainprint.launch.execution import Execution
from trainprint.store.store import Store
from trainprint.tasks import soaking
from trainprint.verdicts.policy import Policy

JOB = ("workload=lstm", "steps=3", "orchestrator=none")
# A bad machine: in one training of a process, a bit flips, or the process dies. No setting tells of it.
BAD_MACHINE = """
import os, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = []

def strike(optimizer, *_):
    steps.append(None)
    if len(steps) == 3 * 2 + 2:
        if os.environ["TROUBLE"] == "crash":
            os._exit(9)
        optimizer.param_groups[0]["params"][0].grad.view(torch.int32)[5, 7] ^= 1 << 3

register_optimizer_step_pre_hook(strike)
"""
SCRIPT = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(2)).sum().backward()
optimizer.step()
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("soak") / "store")
    assert cli("check", cli("record", *JOB).json["run"]).json["verdict"] == "baselined"
    return cli


@pytest.fixture
def baselined(first, tmp_path):
    return first.copy_to(tmp_path / "store")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """On it a repeat takes a minute and all else no time, so that their number does not depend on the load."""
    take, taken = soak.Soak._take, []

    def prepare(*, trouble=None, interrupted_after=None):
        def counted(self, execution):
            if len(taken) == interrupted_after:
                raise KeyboardInterrupt
            taken.append(None)
            return take(self, execution)

        monkeypatch.setattr(soak.Soak, "_take", counted)
        monkeypatch.setattr(soak, "monotonic", lambda: 60.0 * len(taken))
        if trouble:
            (tmp_path / "sitecustomize.py").write_text(BAD_MACHINE)
            monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
            monkeypatch.setenv("TROUBLE", trouble)

    return prepare


def soak_after_the_baseline(store, duration):
    settings = configure([*JOB, f"duration={duration}"])
    return soaking.soak(store, Execution(settings), None, Policy.of(settings), store.check(store.ids("checks")[0]))


def test_one_bad_repeat_among_many_is_corrupt_and_alone_is_kept(baselined, machine):
    machine(trouble="flip")
    result, store = baselined("run", *JOB, "duration=19m"), Store(baselined.store)
    check, counts = result.json, result.json["soak"]
    assert (result.code, check["verdict"], check["recurrence"]) == (1, "corrupt", "transient")
    assert [check["divergence"][name] for name in ("step", "kind", "index", "bit")] == [2, "gradient", [5, 7], 3]
    assert (counts["runs"], counts["differed"], counts["steps"], counts["kept"]) == (20, 1, 59, [check["run"]])
    assert counts["per_run"] == pytest.approx({"rate": 0.05, "low": 0.001265, "high": 0.2487}, rel=1e-3)
    assert "1 of 20 runs differed" in check["reason"]
    # The baseline with its verdict, the soak's first run, and the bad one.
    assert (len(store.ids("runs")), len(store.ids("checks"))) == (3, 2)


def test_a_crash_among_clean_repeats_is_no_pass_and_the_soak_goes_on(baselined, machine):
    machine(trouble="crash")
    check = soak_after_the_baseline(Store(baselined.store), "4m")
    assert (check.exit_code, check.verdict) == (3, "inconclusive")
    assert [check.soak[name] for name in ("runs", "differed", "unfinished")] == [3, 0, 1]


def test_an_interrupted_soak_says_and_stores_what_it_saw(baselined, machine, capsys):
    machine(interrupted_after=3)
    with pytest.raises(KeyboardInterrupt):
        soak_after_the_baseline(store := Store(baselined.store), "30m")
    assert "stopped early: 0 of 3 runs differed" in capsys.readouterr().err
    check = store.check(store.ids("checks")[-1])
    assert (check.verdict, check.soak["runs"]) == ("inconclusive", 3)


def test_a_clean_soak_of_a_script_passes_with_a_bound(cli, script):
    result = cli("run", "orchestrator=none", "duration=0.01s", *script(SCRIPT))
    assert (result.code, result.json["verdict"], result.json["soak"]["kept"]) == (0, "baselined", [])
    assert result.json["soak"]["per_run"] == {"rate": 0, "low": 0, "high": pytest.approx(1 - math.sqrt(0.05))}
    assert "faults are under 0.78 a run" in result.json["reason"]


def test_the_next_execution_loads_while_one_trains_and_none_is_left(monkeypatch):
    alive, numbers = [], count()

    @contextmanager
    def execution(*_, **__):
        alive.append(number := next(numbers))
        try:
            yield number
        finally:
            alive.remove(number)

    monkeypatch.setattr(Execution, "rerun", execution)
    with closing(repeats.repeats(Execution(configure([*JOB, "engine=ddp", "engine.ranks=2"])), "run")) as each:
        assert [(next(each), list(alive)) for _ in range(3)] == [(0, [0, 1]), (1, [1, 2]), (2, [2, 3])]
    assert not alive


def test_a_duration_is_read_and_is_no_part_of_the_workload():
    settings = configure(["duration=1.5h"])
    assert (settings.duration, settings.identity()) == (5400, configure([]).identity())
    assert type(settings).model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize("text", ["0s", "-5m", "soon", "31d", "true", "nan"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(UsageError, match="not a time such as 90s"):
        configure([f"duration={text}"])


def test_record_refuses_a_duration_that_it_would_ignore(cli):
    result = cli("record", *JOB, "duration=1m")
    assert result.code == 2 and "only 'trainprint run'" in result.err


@given(st.integers(1, 30), st.integers(1, 100))
def test_the_limits_leave_the_right_chance_in_each_tail(faults, clean):
    trials = faults + clean

    def chance(p, counts):
        return sum(math.comb(trials, k) * p**k * (1 - p) ** (trials - k) for k in counts)

    limits = rate(faults, trials)
    assert chance(limits["high"], range(faults + 1)) == pytest.approx(0.025)
    assert chance(limits["low"], range(faults, trials + 1)) == pytest.approx(0.025)
