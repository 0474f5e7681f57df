import pytest

from tests.launch.jobs import TROUBLED, recorded
from trainprint.store.store import Store
from trainprint.store.traces import read_steps

pytestmark = pytest.mark.usefixtures("forked")
CTR = ("orchestrator=none", "workload=ctr", "epochs=8")
PS = (*CTR, "engine=ps", "engine.servers=2")


@pytest.mark.parametrize("strategy", ["sync", "async", "half_async", "geo"])
def test_each_strategy_repeats_learns_and_resumes(cli, tmp_path, strategy):
    job = (*PS, f"engine.strategy={strategy}")
    first = cli("run", *job, f"checkpoint.dir={tmp_path}", "checkpoint.every=9").json
    assert [first["verdict"], cli("run", *job).json["verdict"]] == ["baselined", "match"]
    run = Store(cli.store).run(first["run"])
    assert run.workload["engine.strategy"] == strategy
    assert run.epochs[-1]["train_auc"] > 0.85 > run.epochs[0]["train_auc"]
    resumed = recorded(cli, *job, f"resume={tmp_path}/step-000009.pt")
    assert resumed.epochs == run.epochs[2:]
    assert cli("compare", run.run, resumed.run).json["equal"]


def test_sync_follows_data_parallel_with_each_tensor_on_one_server(cli):
    served, plain = recorded(cli, *PS), recorded(cli, *CTR, "engine=ddp", "engine.ranks=1")
    assert served.losses[:8] == pytest.approx(plain.losses[:8], rel=1e-3)
    worker, _, *servers = (
        [row["tensor"] for row in next(read_steps(Store(cli.store), rank.trace))[1].to_pylist()]
        for rank in served.ranks
    )
    assert all(servers) and sorted(servers[0] + servers[1]) == sorted(worker)


def test_without_determinism_updates_are_taken_as_they_come(cli):
    assert recorded(cli, *PS, "engine.strategy=async", "determinism=off").epochs[-1]["train_auc"] > 0.85


@pytest.mark.parametrize("strategy", ["async", "geo"])
def test_a_flip_is_blamed_on_the_worker_or_server_where_it_began(cli, strategy):
    job = (*TROUBLED, "engine=ps", f"engine.strategy={strategy}")
    healthy = recorded(cli, *job)
    for rank, kind in ((1, "local_gradient"), (1, "gradient"), (2, "gradient")):
        fault = ("fault.step=4", f"fault.rank={rank}", f"fault.kind={kind}", "fault.bit=22")
        divergence = cli("compare", healthy.run, recorded(cli, *job, *fault).run).json["divergence"]
        assert [divergence[name] for name in ("step", "rank", "kind", "bit")] == [4, rank, kind, 22]


def test_more_servers_than_tensors_is_refused(cli):
    result = cli("record", *PS, "workload.hidden_sizes=[]", "engine.servers=4")
    assert result.code == 2 and "only 3 tensors" in result.err
