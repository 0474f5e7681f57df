import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import pyarrow.parquet as pq
import pytest

from trainprint.core.errors import UsageError
from trainprint.data.generate import generate
from trainprint.datasets.prepare import DataRequest, content_hash, describe, prepare, source_key

CRITEO = {"label_slot": "click", "sparse_slots": list(range(1, 27)), "dense_slots": ["dense_feature:13"]}


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "reviews.tsv"
    path.write_text("good film\t1\nbad film\t0\nbad plot\t0\n")
    return DataRequest("sentences", path)


def test_the_samples_are_what_their_script_writes():
    for name, text in generate().items():
        assert (files("trainprint.data") / name).read_text() == text, "run: python data/generate.py"


@pytest.mark.parametrize("sample", [DataRequest("sentences"), DataRequest("slots", options=CRITEO)])
def test_a_table_survives_parquet(tmp_path, sample):
    table = prepare(sample)
    pq.write_table(table, tmp_path / "cached.parquet", row_group_size=50)
    cached = pq.read_table(tmp_path / "cached.parquet")
    assert (content_hash(cached), describe(cached)) == (content_hash(table), describe(table))
    assert set(cached["split"].to_pylist()) == {"train", "eval"}


def test_the_content_hash_never_changes(corpus):
    """It is part of every stored platform."""
    assert content_hash(prepare(corpus))[:16] == "be4a7dda5961aaec"


def test_whatever_changes_the_training_changes_key_and_hash(corpus):
    def identify(request):
        return source_key(request), content_hash(prepare(request))

    seen = [identify(replace(corpus, **change)) for change in ({}, {"options": {"seq_len": 8}}, {"eval": corpus.train})]
    assert identify(replace(corpus, options={"hidden_size": 8})) == seen[0]
    for text in ("good film\t1\nbad film\t0\nbad plot\t1\n", "good film\t1\nbad film\t0\nbad film\t0\n"):
        corpus.train.write_text(text)
        seen.append(identify(corpus))
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [5, 5]


def test_paths_that_cannot_be_read_are_refused(corpus):
    for change, cause in [
        ({"train": corpus.train.parent}, "is a folder"),
        ({"eval": corpus.train.with_name("absent.tsv")}, "absent.tsv: No such file"),
        ({"train": None, "eval": corpus.train}, "data.train is not"),
    ]:
        with pytest.raises(UsageError, match=cause):
            source_key(replace(corpus, **change))


def test_preparing_does_not_load_torch():
    script = "import sys, trainprint.datasets.prepare as p; p.prepare(p.DataRequest('sentences')); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
