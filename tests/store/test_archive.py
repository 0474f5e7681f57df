import random
import zipfile
from dataclasses import replace

import pyarrow as pa
import pytest
import torch

import trainprint
from tests.store.making import add_run, cli, flip, paths_in, verdict_on
from trainprint.store import archive, parquet
from trainprint.store.baselines import all_baselines, move_path, promote
from trainprint.store.records import Baseline, Run
from trainprint.store.store import Store, run_path, shared_paths


@pytest.fixture
def other(tmp_path):
    return Store(tmp_path / "other")


@pytest.fixture
def run(store):
    run = add_run(store)
    store.files.create(f"operators/{run.run}/step-2.parquet", parquet.encode(pa.table({"name": ["mm"]})))
    promote(store, run, "")
    return run


@pytest.fixture
def file(store, run, tmp_path):
    assert cli(store, "export", "-o", tmp_path / "a.zip").code == 0
    return tmp_path / "a.zip"


def rewrite(file, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as source:
        members = {name: source.read(name) for name in source.namelist()} | changes
    with zipfile.ZipFile(file, "w", compression) as target:
        for name, content in members.items():
            if content is not None:
                target.writestr(name, parquet.encode(content) if isinstance(content, pa.Table) else content)


def refusal(other, file):
    before = set(file.parent.rglob("*"))
    done = cli(other, "import", file)
    assert done.code == 2 and set(file.parent.rglob("*")) == before, done
    return done.err


def test_a_baseline_travels_with_all_it_needs(store, run, file, other):
    assert cli(other, "import", file, "--json").json["baselines"] == [run.run]
    assert paths_in(other) == paths_in(store) | {f"imported/{run.run}"}
    before = paths_in(other)
    again = cli(other, "import", file, "--json").json
    assert (again["runs"], again["known_runs"], again["baselines"]) == ([], [run.run], [])
    assert paths_in(other) == before
    assert [verdict_on(other, add_run(other, bits=bits)).verdict for bits in (0, 1)] == ["match", "corrupt"]


def test_a_recorded_training_hashes_to_its_names(store, other, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    with trainprint.record(model, optimizer, store=store.location, check_frequency=2) as recorder:
        for _ in range(3):
            (loss := model(torch.rand(2, 4)).sum()).backward()
            optimizer.step()
            recorder.step(loss)
    long = add_run(store, steps=12_000)
    cli(store, "export", "--all", "-o", tmp_path / "a.zip")
    assert cli(other, "import", tmp_path / "a.zip", "--json").json["runs"] == [recorder.run_id, long.run]


def test_export_gives_the_same_bytes_and_only_what_was_asked(store, run, file, tmp_path):
    extra, again = add_run(store, bits=1), tmp_path / "b.zip"
    cli(store, "export", "-o", again)
    assert again.read_bytes() == file.read_bytes()
    with zipfile.ZipFile(file) as written:
        assert {member.date_time for member in written.infolist()} == {(1980, 1, 1, 0, 0, 0)}
    named = cli(store, "export", extra.run, "-o", again, "--json").json
    assert (named["runs"], named["baselines"]) == ([extra.run], [])
    assert cli(store, "export", extra.run, "--baselines", "-o", again, "--json").json["baselines"] == [run.run]


def test_a_failed_export_leaves_the_earlier_file(store, run, file, other):
    content = file.read_bytes()
    assert cli(other, "export", "-o", file).code == 2
    assert cli(store, "export", "-o", file.parent / "no/folder").code == 2
    flip(store.full_path(shared_paths(run)[0]))
    assert cli(store, "export", "-o", file).code == 3
    assert file.read_bytes() == content and not list(file.parent.glob(".*"))


def test_a_different_baseline_is_never_displaced_silently(run, file, other):
    own = add_run(other, bits=1)
    promote(other, own, "")
    assert "--on-conflict" in refusal(other, file)
    assert cli(other, "import", file, "--on-conflict", "keep", "--json").json["kept"] == [own.run]
    assert [each.run for each in all_baselines(other)[0]] == [own.run]
    assert own.run in cli(other, "import", file, "--on-conflict", "replace").out
    assert [each.run for each in all_baselines(other)[0]] == [run.run]
    assert cli(other, "baseline", "rollback", "--json").json["baselines"][0]["run"] == own.run


def test_the_marker_precedes_the_run(run, file, other, monkeypatch):
    created, create = [], type(other.files).create
    monkeypatch.setattr(type(other.files), "create", lambda *given: created.append(given[1]) or create(*given))
    cli(other, "import", file)
    assert created.index(f"imported/{run.run}") < created.index(run_path(run.run))


def test_a_run_made_here_is_neither_marked_nor_changed(store, run, file):
    rewrite(file, {f"operators/{run.run}/step-3.parquet": pa.table({"name": ["forged"]})})
    before = paths_in(store)
    assert cli(store, "import", file).code == 0 and paths_in(store) == before
    rewrite(file, {run_path(run.run): Run.to_table([replace(run, settings={"command": "anything"})])})
    assert "another run with the id" in refusal(store, file)


@pytest.mark.parametrize(
    "name", ["../out", "runs/../../out", "ABSOLUTE", "runs\\..\\out", "imported/x", "claims/x", "runs/", "x.py"]
)
def test_only_a_store_s_own_names_are_unpacked(file, other, name):
    rewrite(file, {str(file.parent / "out") if name == "ABSOLUTE" else name: b"x"})
    assert "it holds" in refusal(other, file)


def test_forged_content_is_refused_though_its_checksums_are_right(store, run, file, other):
    stranger, (baseline,) = add_run(store, bits=1), all_baselines(store)[0]
    (trace, rng), (foreign_trace, foreign_rng) = shared_paths(run), shared_paths(stranger)
    rows, move = store.read_table(trace), move_path(baseline.key, 1)

    def as_run(**fields):
        return {run_path(run.run): Run.to_table([replace(run, **fields)])}

    nested = []
    for _ in range(40):
        nested = [nested]
    swapped = replace(run.ranks[0], trace=stranger.ranks[0].trace)
    forgeries = [
        ({trace: store.read_table(foreign_trace)}, "does not hash to its name"),
        ({trace: rows.slice(1)}, "does not hash to its name"),
        ({trace: rows.set_column(2, "tensor", [["renamed"] * len(rows)])}, "does not hash to its name"),
        ({trace: rows.set_column(2, "tensor", pa.nulls(len(rows), pa.string()))}, "lacks values"),
        ({trace: rows.drop_columns("norm")}, "columns"),
        ({trace: None}, "is missing"),
        ({rng: store.read_table(foreign_rng)}, "does not hash to its name"),
        ({foreign_trace: rows}, "belongs to none"),
        (as_run(ranks=[swapped]) | {foreign_trace: store.read_table(foreign_trace)}, "fingerprint of rank 0"),
        (as_run(fingerprint=stranger.fingerprint), "do not hash to its fingerprint"),
        (as_run(ranks=[], fingerprint=None), "do not hash to its fingerprint"),
        (as_run(ranks=[replace(run.ranks[0], trace="../x")]), "not the name of a file"),
        (as_run(ranks=[{}]), "is not a run"),
        (as_run(ranks=[replace(run.ranks[0], tensors="9")]), "wrong type in 'ranks'"),
        (as_run(run=stranger.run), "holds another run"),
        (as_run(workload=[1]), "is not a run"),
        (as_run(status="fine"), "wrong type in 'status'"),
        (as_run(metrics={"a": nested}), "nests 'metrics'"),
        (as_run(faulted=True), "cannot be a baseline"),
        ({move: Baseline.to_table([replace(baseline, fingerprint="0")])}, "not the one"),
        ({move: Baseline.to_table([replace(baseline, workload={"script": "x"})])}, "not the one"),
        ({move: Baseline.to_table([baseline, baseline])}, "two baselines"),
        ({f"operators/{run.run}/step-2.parquet": b"x"}, "is damaged"),
        ({"trainprint-archive.json": b'{"format": 2}'}, "upgrade trainprint"),
        ({"trainprint-archive.json": b"[" * 60_000}, "not a trainprint archive"),
        ({"trainprint-archive.json": None}, "not a trainprint archive"),
    ]
    sound = file.read_bytes()
    for changes, words in forgeries:
        file.write_bytes(sound)
        rewrite(file, changes)
        assert words in refusal(other, file)


def test_a_damaged_archive_is_refused_or_imported_whole(store, run, file, tmp_path):
    sound, chance, refused = file.read_bytes(), random.Random(3), 0
    for number in range(150):
        file.write_bytes(sound if number % 10 else sound[: chance.randrange(len(sound))])
        if number % 10:
            # Mostly in the list of members at the end, which no checksum covers.
            flip(file, -1 - chance.randrange(800 if number % 3 else len(sound)), chance.randrange(8))
        target = Store(tmp_path / str(number))
        code = cli(target, "import", file).code
        refused += code == 2
        assert (code, paths_in(target)) in [(2, set()), (0, paths_in(store) | {f"imported/{run.run}"})]
    assert refused > 75


@pytest.mark.parametrize(
    ("limit", "words"),
    [("MAX_BYTES", "larger than"), ("MAX_FILES", "more than 3 files"), ("_MAX_DIRECTORY_BYTES", "list of files")],
)
def test_limits(file, other, monkeypatch, limit, words):
    monkeypatch.setattr(archive, limit, 3)
    assert words in refusal(other, file)


def test_a_compressed_or_absent_archive_is_refused(file, other):
    rewrite(file, {}, zipfile.ZIP_DEFLATED)
    assert "more than its own size" in refusal(other, file)
    assert "there is no file" in refusal(other, file.with_name("absent"))
