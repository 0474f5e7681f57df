import pytest

from tests.launch.jobs import TROUBLED, recorded
from tests.support import SMALL
from trainprint.store.store import Store

pytestmark = pytest.mark.usefixtures("forked")
TWO = (*TROUBLED, "engine.ranks=2")
FLIP = ("fault.step=2", "fault.rank=1", "fault.index=5", "fault.bit=20")


def test_ranks_follow_one_rank_within_rounding_and_evaluation_counts_each_sample_once(cli):
    # The 64 held-out sentences end in a batch of one, which two of three ranks have no part of.
    common = (*SMALL, "batch_size=9", "workload.dropout=0", "engine=ddp")
    one, three = (recorded(cli, *common, f"engine.ranks={ranks}") for ranks in (1, 3))
    assert three.losses == pytest.approx(one.losses, rel=1e-5)
    assert three.epochs[-1] == pytest.approx(one.epochs[-1], rel=1e-5)
    one, three = (recorded(cli, *common, "steps=8", "action=infer", f"engine.ranks={ranks}") for ranks in (1, 3))
    assert three.losses == pytest.approx(one.losses, rel=1e-5)
    assert three.epochs == [pytest.approx(one.epochs[0], rel=1e-5)]


def test_a_flip_in_a_local_gradient_is_blamed_on_its_rank_and_host(cli, forked, monkeypatch):
    forked("gpu-01", "gpu-02")
    assert [cli("run", *TWO).json["verdict"] for _ in range(2)] == ["baselined", "match"]
    check = cli("run", *TWO, *FLIP, "fault.kind=local_gradient", "fault.tensor=0.bias").json
    assert (check["verdict"], check["recurrence"], check["node"]) == ("corrupt", "transient", "gpu-02")
    where = {"step": 2, "rank": 1, "host": "gpu-02", "kind": "local_gradient", "tensor": "0.bias"}
    assert check["divergence"] == where | {"index": [5], "bit": 20}
    assert Store(cli.store).run(check["run"]).nodes == ["gpu-01", "gpu-02"]
    on_the_link = recorded(cli, *TWO, *FLIP, "fault.kind=gradient", "fault.tensor=0.bias")
    assert "local gradients agree and reduced ones differ" in cli("compare", check["baseline"], on_the_link.run).out
    monkeypatch.setenv("TROUBLE", "everywhere")
    on_both = cli("check", recorded(cli, *TWO).run).json
    assert (on_both["verdict"], on_both["next"], on_both["node"]) == ("corrupt", "review", "gpu-01")
    assert on_both["suspects"] == ["gpu-01", "gpu-02"]


@pytest.mark.parametrize(
    ("hosts", "rank", "recurrence", "verdict", "words"),
    [
        ("abc", 0, "persistent", "corrupt", "The one that differs is rank 0 on a."),
        ("ab", 0, "transient", "corrupt", "The one that differs is rank 0 on a."),
        ("ab", 1, "persistent", "inconclusive", "rank 0 on a, rank 1 on b"),
        ("aa", 1, "persistent", "corrupt", "rank 0 on a, rank 1 on a"),
    ],
)
def test_replicas_that_disagree_need_no_baseline(cli, forked, hosts, rank, recurrence, verdict, words):
    forked(*hosts)
    fault = (*FLIP, "fault.kind=weight", f"fault.rank={rank}", f"fault.recurrence={recurrence}")
    check = cli("run", *TROUBLED, f"engine.ranks={len(hosts)}", *fault).json
    assert (check["verdict"], check["recurrence"]) == (verdict, recurrence)
    assert check["next"] == ("drain" if verdict == "corrupt" else "review")
    assert words in check["reason"]
    assert [check["divergence"][name] for name in ("step", "kind", "index", "bit")] == [2, "weight", [0, 5], 20]


def test_a_rank_on_another_platform_is_neither_corrupt_nor_a_baseline(cli, monkeypatch):
    assert cli("run", *TWO).json["verdict"] == "baselined"
    monkeypatch.setenv("TROUBLE", "platform")
    check = cli("run", *TWO, "check.allow_drift=true").json
    assert (check["verdict"], check["exit_code"]) == ("drift", 1)
    assert check["changes"] == {"other_ranks": [None, "rank 1 has NCCL_PROTO=Simple"]}
    refusal = cli("baseline", "promote", check["run"])
    assert refusal.code == 2 and "replicas disagree" in refusal.err


def test_three_ranks_resume_to_the_same_bits(cli, tmp_path):
    common = (*TROUBLED, "engine.ranks=3", "steps=6")
    whole = recorded(cli, *common, f"checkpoint.dir={tmp_path}", "checkpoint.every=2")
    resume = f"resume={tmp_path}/step-000002.pt"
    resumed = recorded(cli, *common, resume)
    assert resumed.epochs == whole.epochs
    assert cli("compare", whole.run, resumed.run).json["equal"]
    refusal = cli("record", *TWO, resume)
    assert refusal.code == 2 and "ranks=3, not parallelism=data, ranks=2" in refusal.err


@pytest.mark.parametrize("engine", ["ddp", "ps"])
@pytest.mark.parametrize(("trouble", "words"), [("raise", "rank 1 on n: ValueError"), ("hang", ": rank 1 on n hung")])
def test_the_rank_that_failed_is_named_and_not_those_that_wait(cli, monkeypatch, engine, trouble, words):
    monkeypatch.setenv("TROUBLE", trouble)
    result = cli("run", *TROUBLED, f"engine={engine}", "node=n", f"timeout={3 if trouble == 'hang' else 60}")
    assert (result.code, result.json["verdict"]) == (3, "inconclusive")
    assert words in result.json["reason"]
    assert "_make_trouble" in result.err


def test_a_failure_of_the_network_keeps_its_text_and_points_to_no_node(cli, forked, monkeypatch):
    forked("a", "b")
    monkeypatch.setenv("TROUBLE", "network")
    check = cli("run", *TROUBLED, "engine=ddp").json
    assert "rank 1 on b lost contact with the others: NCCL error: the planted failure" in check["reason"]
    assert (check["verdict"], check["suspects"]) == ("inconclusive", [])


def test_a_verdict_counts_for_every_host_of_its_run(cli, forked, monkeypatch):
    forked("a", "b")
    monkeypatch.setenv("TROUBLE", "raise")
    assert cli("run", *TROUBLED, "engine=ddp").json["suspects"] == ["b"]
    assert cli("health", "--node", "b").json["verdict"] == "inconclusive"
    monkeypatch.delenv("TROUBLE")
    assert cli("run", *TROUBLED, "engine=ddp").code == 0
    assert [cli("health", "--node", node).json["state"] for node in "ab"] == ["sound", "sound"]


def test_explain_replays_a_slurm_run_where_there_is_no_slurm(cli, monkeypatch, tmp_path):
    job = (*TROUBLED, "engine=slurm", "engine.executor=local", f"engine.folder={tmp_path}")
    healthy = recorded(cli, *job)
    faulted = recorded(cli, *job, *FLIP, "fault.tensor=0.bias", "fault.recurrence=persistent")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("trainprint.launch.slurm.require_slurm", None)
    result = cli("explain", faulted.run, "--against", healthy.run)
    assert "error" not in result.json
    assert result.json["divergence"]["rank"] == 1
