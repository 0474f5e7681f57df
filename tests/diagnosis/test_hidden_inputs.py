"""`audit` names the lines whose generators, listings and memory the bits depend on, and no other line."""

import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("forked_audit")
TRAINING = """
import glob, os, pathlib, random, tempfile
import numpy as np
import torch

torch.manual_seed(0)
{setup}
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.full([3], float(index)) + ({draw})
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(Samples(), batch_size=2):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def audit(cli, script, tmp_path, monkeypatch):
    """Return the audit's JSON, and the kind of each cause by the text of its line."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").mkdir()
    for name in "123":
        (tmp_path / "shards" / name).touch()

    def run(setup, draw, *words):
        source = TRAINING.format(setup="\n".join(setup), draw=draw)
        result = cli("audit", "--runs", "2", *words, *script(source)).json
        lines = source.splitlines()
        return result, {lines[int(each["source"].rpartition(":")[2]) - 1]: each["kind"] for each in result["causes"]}

    return run


def test_generators_without_a_seed_are_named(audit):
    unseeded = [
        "a = random.Random()",
        "b = np.random.default_rng()",
        "c = np.random.RandomState()",
        "d = torch.Generator(); d.seed()",
    ]
    result, causes = audit(unseeded, "a.random() + b.random() + c.rand() + torch.rand(1, generator=d)")
    assert causes == dict.fromkeys(unseeded, "unseeded_generator")
    assert (result["reproducible"], result["remedies"], result["lines"]) == (False, ["seed"], [])


def test_what_is_seeded_sorted_filled_or_unused_is_not_named(audit):
    setup = [
        "a = random.Random(); a.seed(1); unused = np.random.default_rng(); unused.random()",
        "b = np.random.RandomState(1); c = torch.Generator().manual_seed(1)",
        "assert isinstance(torch.default_generator, torch.Generator); tempfile.TemporaryDirectory().cleanup()",
        "names = sorted(os.listdir('shards')); count = len(glob.glob('shards/*'))",
        "d = np.empty(1); d[0] = count; e = torch.empty(1).fill_(int(names[0]))",
    ]
    result, causes = audit(setup, "a.random() + b.rand() + torch.rand(1, generator=c) + d[0] + e")
    assert (result["reproducible"], causes, result["notes"]) == (True, {}, [])


def test_listings_and_a_default_seed_are_named_although_the_runs_agree(audit):
    listings = ["a = os.listdir('shards')[0]", "b = next(pathlib.Path('shards').glob('*')).name"]
    result, causes = audit([*listings, "c = torch.Generator()"], "int(a + b) + torch.rand(1, generator=c)")
    assert causes == dict.fromkeys(listings, "unsorted_listing") | {"c = torch.Generator()": "default_seed"}
    assert (result["reproducible"], "another file system" in result["reason"]) == (True, True)


@pytest.mark.parametrize(
    ("line", "draw"),
    [
        ("a = torch.Tensor(3).clone()", "a[0] * 1e-38 if index > 3 else 0"),
        ("a = np.empty(3, 'uint8')", "int(a[0])"),
    ],
)
def test_memory_that_was_never_written_is_named_whether_or_not_the_runs_agree(audit, line, draw):
    result, causes = audit([line], draw)
    assert (result["reproducible"], result["remedies"], causes) == (False, [], {line: "uninitialised_memory"})


def test_a_parameter_that_was_never_initialised_is_named(cli):
    path = ROOT / "tests" / "scripts" / "mistakes.py"
    result = cli("audit", "--runs", "2", "--", sys.executable, path, "bias_never_filled").json
    (cause,) = result["causes"]
    assert "torch.empty(8)" in path.read_text().splitlines()[int(cause["source"].rpartition(":")[2]) - 1]
    assert (result["reproducible"], result["remedies"], "'body.bias'" in cause["reason"]) == (False, [], True)


@pytest.mark.parametrize(("draw", "moves_bits"), [("torch.rand(1)", True), ("0", False)])
def test_the_number_of_data_workers_is_varied(audit, draw, moves_bits):
    result, _ = audit([], draw, "--vary", "num_workers=0,2")
    assert [each["moves_bits"] for each in result["variations"]] == [moves_bits]


def test_workers_are_not_cleared_where_there_is_no_loader(audit):
    result, _ = audit(
        ["torch.utils.data.DataLoader = lambda data, batch_size: torch.ones(1, 2, 3)"], "0", "--vary", "num_workers=0,2"
    )
    assert [(each["moves_bits"], "no DataLoader" in each["reason"]) for each in result["variations"]] == [(None, True)]


@pytest.mark.parametrize("words", [["num_workers=0,2"], ["num_workers=0,-1", "--", "python", "train.py"]])
def test_workers_need_a_script_and_whole_numbers(cli, words):
    result = cli("audit", "--vary", *words)
    assert (result.code, "num_workers" in result.err) == (2, True)
