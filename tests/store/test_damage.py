import io
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.store.making import add_check, add_run, cli, flip, paths_in, verdict_on
from trainprint.core.errors import DamagedFileError, UsageError
from trainprint.store import parquet
from trainprint.store import store as store_module
from trainprint.store.baselines import move_path, promote
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store, run_path, shared_paths


def test_every_flipped_bit_and_every_truncation_is_seen():
    content = parquet.encode(pa.table({"a": [1, 2]}))
    assert parquet.decode(content, "f")["a"].to_pylist() == [1, 2]
    damaged = [content[:length] for length in range(len(content))] + [content + b"\0"]
    for offset, byte in enumerate(content):
        damaged += [content[:offset] + bytes([byte ^ 1 << bit]) + content[offset + 1 :] for bit in range(8)]
    for each in damaged:
        with pytest.raises(DamagedFileError, match="f is damaged"):
            parquet.decode(each, "f")


@pytest.mark.parametrize("kind", ["run", "trace", "rng", "move"])
@pytest.mark.parametrize("bits", [0, 1], ids=["would match", "would be corrupt"])
def test_a_damaged_baseline_is_named_and_decides_nothing(store, kind, bits):
    first, bystander = add_run(store), add_run(store, name="other", bits=7)
    key = promote(store, first, "").key
    trace, rng = shared_paths(first)
    path = {"run": run_path(first.run), "trace": trace, "rng": rng, "move": move_path(key, 1)}[kind]
    run, file = add_run(store, bits=bits), Path(store.full_path(path))
    assert verdict_on(store, run).verdict == ["match", "corrupt"][bits]
    content, chance = file.read_bytes(), random.Random(kind)
    harms = [lambda: flip(file, chance.randrange(len(content)), chance.randrange(8))] * 5
    harms += [lambda: os.truncate(file, chance.randrange(len(content))), lambda: os.truncate(file, 0)]
    for harm in [*harms, file.unlink]:
        file.write_bytes(content)
        harm()
        check = verdict_on(store, run)
        assert (check.verdict, check.next) == ("inconclusive", "review") and path in check.reason
        found = cli(store, "verify", "--json")
        assert found.code == 3 and [problem["file"] for problem in found.json["problems"]] == [path]
        assert {bystander.run, run.run} <= {listed["run"] for listed in cli(store, "runs", "--json").json}


def test_verify_names_each_bad_file_of_any_folder(store):
    run, gone = add_run(store), add_run(store)
    check = add_check(store, gone)
    key = promote(store, run, "").key
    promote(store, run, "")
    others = ["data/a.parquet", f"operators/{run.run}/step-1.parquet", "unknown/deep/a.parquet"]
    for path in others:
        store.files.create(path, parquet.encode(pa.table({"a": [1]})))
    store.files.create("runs/.half.draft", b"PAR1")
    assert cli(store, "verify").code == 0

    damaged = [*others, f"checks/{add_check(store, run).check}.parquet"]
    for path in damaged:
        flip(store.full_path(path))
    damaged.append(run_path(new_id()))
    shutil.copy(store.full_path(run_path(run.run)), store.full_path(damaged[-1]))
    missing = [run_path(gone.run), move_path(key, 1)]
    for path in missing:
        store.files.delete(path)
    found = {problem["file"]: problem["kind"] for problem in cli(store, "verify", "--json").json["problems"]}
    assert found == dict.fromkeys(damaged, "damaged") | dict.fromkeys(missing, "missing")
    shown = cli(store, "verify")
    assert shown.code == 3 and all(path in shown.out for path in [*found, check.check])


def test_verify_of_a_mistyped_store_is_no_pass(store):
    assert cli(store, "verify").code == 2


def test_a_newer_format_is_refused_in_words(store, monkeypatch):
    old = add_run(store)
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "FORMAT", 2)
        new = add_run(store)
    shown, listed, found = cli(store, "show", new.run), cli(store, "runs", "--json"), cli(store, "verify", "--json")
    assert shown.code == 3 and "has format 2" in shown.err and "upgrade trainprint" in shown.err
    assert [run["run"] for run in listed.json] == [old.run] and "has format 2" in listed.err
    assert found.code == 3 and [problem["kind"] for problem in found.json["problems"]] == ["newer_format"]
    assert cli(store, "prune", "--older-than", "1d").code == 3


@pytest.mark.parametrize("name", ["../../up", "/abs", "a'b\"c", "..", "a\nb\x1b[2J", "[red]:smile:", "é" * 500])
def test_names_stay_names(tmp_path, store, name):
    run = add_run(store, name=name, node=name)
    promote(store, run, name)
    assert store.find_run(f"{name}@latest") == run
    assert [path.name for path in tmp_path.iterdir()] == ["store"] and len(paths_in(store)) == 5
    assert cli(store, "baseline", "history", name, "--json").json[0]["reason"] == name
    for words in (["runs"], ["show", "latest"], ["baseline", "list"], ["baseline", "history"]):
        shown = cli(store, *words).out
        assert "\x1b" not in shown and name[:12].replace("\n", "\\n").replace("\x1b", "\\x1b") in shown


def test_bytes_that_are_not_text_do_not_lose_a_run(store):
    assert store.run(add_run(store, name=os.fsdecode(b"a\xff")).run).name == "a\\udcff"


def test_any_text_survives_storage(store):
    run = add_run(store)

    @given(st.text(), st.dictionaries(st.text(), st.text() | st.integers() | st.none()))
    def survives(text, fields):
        odd = replace(run, name=text, error=text, platform=fields)
        assert Run.from_table(parquet.decode(parquet.encode(Run.to_table([odd])), "f")) == [odd]

    survives()


def test_a_stored_name_cannot_lead_out_of_the_store(store):
    run = add_run(store)
    with pytest.raises(DamagedFileError, match="is not the name of a file"):
        store.verify_traces(replace(run, ranks=[replace(run.ranks[0], trace="../../secret")]))
    with pytest.raises(DamagedFileError, match="is not a run's id"):
        store.run("../../secret")


@pytest.mark.parametrize("location", ["gs://user:hunter2@bucket/a", "s3:/bucket/a"])
def test_other_urls_are_refused_unquoted(location):
    with pytest.raises(UsageError, match="a folder or an s3") as refusal:
        Store(location)
    assert "hunter2" not in str(refusal.value)


def test_limits_on_what_is_read(store, monkeypatch):
    run = add_run(store)
    table = Run.to_table([run])

    def refusal(table):
        store.files.create(path := run_path(new_id()), parquet.encode(table))
        with pytest.raises(DamagedFileError) as refused:
            store.read_records(path, Run)
        return str(refused.value)

    assert "more than 10,000 rows" in refusal(table.take([0] * 10_001))
    assert "is not a run" in refusal(table.drop_columns("notes").append_column("notes", [["[" * 200_000]]))
    assert "is not a run" in refusal(pa.table({"a": [1]}))
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 1 << 20)
    assert "row group of more than" in refusal(pa.table({"name": ["a" * (2 << 20)]}))
    assert "unpacks to more than" in refusal(pa.table({"name": ["a" * 10_000] * 1000}))
    monkeypatch.setattr(parquet, "MAX_GROUP_VALUES", 1000)
    assert "row group of more than" in refusal(pa.table({"losses": [[0.0] * 2000]}))

    os.truncate(store.full_path(run_path(run.run)), store_module.MAX_RECORD_BYTES + 1)
    with pytest.raises(DamagedFileError, match="larger than 256 MiB"):
        store.run(run.run)
    content = parquet.encode(table)
    monkeypatch.setattr(parquet, "MAX_FOOTER_BYTES", 100)
    with pytest.raises(DamagedFileError):
        parquet.verify(io.BytesIO(content), "f")
    monkeypatch.setattr(store_module, "MAX_LOG_BYTES", 3)
    store.add_logs(run.run, {"rank-0.log": b"beginning and end"})
    assert list(store.logs(run.run).values()) == ["end"]


def test_pyarrow_pandas_and_duckdb_read_the_folders_unaided(store):
    runs = [add_run(store, bits=bits, torch=str(bits)) for bits in range(2)]
    for run in runs:
        promote(store, run, "")
        add_check(store, run)
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
    for folder, rows in {"runs": 2, "traces": 18, "rng": 6, "baselines": 3, "checks": 2}.items():
        store.files.create(f"{folder}/.half.draft", b"PAR1")
        path = store.full_path(folder)
        assert ds.dataset(path).to_table().num_rows == len(pd.read_parquet(path)) == rows
        assert len(database.execute("FROM read_parquet(?)", [f"{path}/**/*.parquet"]).df()) == rows
    query = "SELECT run, platform->>'torch', losses[2] FROM read_parquet(?) ORDER BY 2"
    found = database.execute(query, [store.full_path("runs/*.parquet")]).fetchall()
    assert found == [(runs[0].run, "0", 0.5), (runs[1].run, "1", 0.5)]
