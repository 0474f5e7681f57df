import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainprint
from tests.scripts import mistakes
from tests.support import ROOT, Cli
from trainprint.findings.tally import Tally
from trainprint.store.store import Store

SCRIPT = ("--", sys.executable, ROOT / "tests" / "scripts" / "mistakes.py")
RANKS = """
import multiprocessing, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def train(rank, how, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    data, mesh = torch.randn(2, 16, 6), init_device_mesh("cpu", (2,))
    if how == "tensor_parallel":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    elif how == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(data[rank if how in ("sound", "bypassed") else 0], 4, shuffle=True):
        (model.module if how == "bypassed" else model)(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()

ranks = [multiprocessing.get_context("fork").Process(target=train, args=(rank, *sys.argv[1:])) for rank in range(2)]
[rank.start() for rank in ranks]
[rank.join() for rank in ranks]
"""


@pytest.mark.parametrize("name", mistakes.SOUND)
def test_a_sound_training_has_no_finding(cli, name):
    result = cli("record", "orchestrator=none", *SCRIPT, name)
    assert (result.code, result.json["findings"]) == (0, []), result.err


@pytest.mark.parametrize("name", mistakes.MISTAKES)
def test_one_mistake_is_one_finding(cli, name):
    _, code, step, tensors = mistakes.MISTAKES[name]
    findings = cli("record", "orchestrator=none", *SCRIPT, name).json["findings"]
    assert [(each["code"], each["step"]) for each in findings] == [(code, step)]
    assert findings[0]["tensors"] == (tensors or findings[0]["tensors"]) != []


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("sound", {}),
        ("tensor_parallel", {}),
        ("fsdp", {"same_batch_on_ranks": "the same batch at every step"}),
        ("shuffled", {"same_batch_on_ranks": "the same samples in an epoch"}),
        ("bypassed", {"replicas_differ": "step 1"}),
    ],
)
def test_ranks(cli, script, how, expected):
    result = cli("record", "orchestrator=none", *script(RANKS), how, "{run_dir}")
    found = {each["code"]: each["reason"] for each in result.json["findings"]}
    assert (result.code, found.keys()) == (0, expected.keys()), result.err
    assert all(words in found[code] for code, words in expected.items())


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("findings") / "store")
    return cli, cli("run", "orchestrator=none", *SCRIPT, "head_left_out")


def test_a_finding_shows_everywhere_and_leaves_the_exit_code_alone(flawed):
    cli, result = flawed
    (finding,) = result.json["findings"]
    assert (result.code, result.json["verdict"]) == (0, "baselined")
    assert list(finding) == ["code", "step", "tensors", "reason", "advice"]
    assert cli("show", "latest").json["findings"] == cli("check", "latest").json["findings"] == [finding]
    with open(result.json["report"]) as page:
        for text in (cli.text("show", "latest").out, cli.text("check", "latest").out, page.read()):
            assert "not_in_optimizer" in text and finding["advice"] in text


def test_findings_fail_a_run_on_request_unless_they_are_ignored(flawed):
    cli, _ = flawed
    failed = cli("check", "latest", "check.findings=fail")
    assert (failed.code, failed.json["verdict"], "not_in_optimizer" in failed.json["reason"]) == (1, "unmet", True)
    ignored = cli("check", "latest", "check.findings=fail", "check.ignore=[not_in_optimizer]")
    assert (ignored.code, ignored.json["findings"]) == (0, [])
    for setting in ("check.ignore=[no_such_code]", "check.ignore=[replicas_differ]", "check.findings=maybe"):
        assert cli("check", "latest", setting).code == 2


@pytest.mark.parametrize(
    "expectation",
    [
        "{type: expect_table_row_count_to_equal, value: 0}",
        "{type: expect_column_values_to_not_be_in_set, column: code, value_set: [not_in_optimizer]}",
    ],
)
def test_a_suite_can_test_the_findings_and_an_empty_table_passes(flawed, tmp_path, expectation):
    cli, _ = flawed
    (tmp_path / "expectations").mkdir()
    (tmp_path / "expectations" / "mine.yaml").write_text(f"findings: [{expectation}]")
    words = ("check", "latest", "--config-dir", tmp_path, "expectations=mine")
    assert cli(*words).json["verdict"] == "unmet"
    assert cli(*words, "check.ignore=[not_in_optimizer]").code == 0


def test_findings_travel_in_an_archive(flawed, cli, tmp_path):
    assert flawed[0]("export", "--output", tmp_path / "runs.zip").code == 0
    assert cli("import", tmp_path / "runs.zip").code == 0
    assert cli("show", "latest").json["findings"] == flawed[1].json["findings"]


def test_a_users_own_loop_is_examined_and_the_seeding_functions_are_put_back(tmp_path):
    model = mistakes.network()
    optimizer = torch.optim.SGD(model.body.parameters(), lr=0.1)
    seeders = (torch.manual_seed, np.random.seed)
    with trainprint.record(model, optimizer, store=tmp_path) as recorder:
        mistakes.train(model, mistakes.fresh(2), optimizer, after=lambda _: recorder.step())
    assert [finding.code for finding in Store(tmp_path).run(recorder.run_id).findings] == ["not_in_optimizer"]
    assert (torch.manual_seed, np.random.seed) == seeders


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=20), st.integers(1, 20))
def test_a_tally_finds_the_weights_that_moved_however_the_rows_are_grouped(rows, group_size):
    tally = Tally([["weight", str(key), "float32", [1]] for key in range(4)])
    for start in range(0, len(rows), group_size):
        ids, values = np.array(rows[start : start + group_size]).T
        tally.add(start + np.arange(len(ids)), ids, np.repeat(values, 32).astype(np.uint8).reshape(-1, 32))
    assert tally.moved_weights() == {str(key) for key, value in rows if (key, (value + 1) % 3) in rows}


@pytest.mark.parametrize("name", ["ctr", "lstm"])
def test_built_in_workloads_have_no_finding(cli, name):
    result = cli("record", "orchestrator=none", f"workload={name}", "steps=6")
    assert (result.code, result.json["findings"]) == (0, [])


def test_prefect_gets_a_table_and_a_section_of_findings(flawed, monkeypatch):
    from trainprint.tasks import artifacts

    published = {}
    for name in ("create_table_artifact", "create_markdown_artifact"):
        monkeypatch.setattr(artifacts, name, lambda content, key, description: published.update({key: content}))
    for name in ("emit_verdict", "log_outcome", "served_pages"):
        monkeypatch.setattr(artifacts, name, lambda *_: None)
    artifacts.publish_check(Store(flawed[0].store), trainprint.check("latest", store=flawed[0].store))
    assert [row["tensors"] for row in published["findings"]] == ["head.weight, head.bias"]
    assert "| not_in_optimizer | 1 |" in published["verdict"]
