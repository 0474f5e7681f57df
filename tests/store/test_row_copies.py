"""The copy of a record in its footer says what the columns say, or it is not used."""

import io
import json
import math
import random
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.store.making import add_run, cli, flip
from trainprint.core.errors import DamagedFileError
from trainprint.store import parquet, row_copies
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store, run_path


def some_text(chance):
    return "".join(chance.choices(['"', "\\", "\n", "é", "😀", "\udcff", "a", ";row=", "\0"], k=chance.randrange(6)))


@pytest.mark.parametrize("seed", range(3))
def test_a_run_reads_the_same_from_its_copy_and_from_its_columns(store, seed):
    chance, model = random.Random(seed), add_run(store)
    for steps in (0, 1, 9, 100, 10_000):
        losses = [None, math.nan, -math.inf, -0.0, *struct.unpack(f"{steps}d", chance.randbytes(8 * steps))]
        metrics = {some_text(chance): [losses[:9], 10**30, some_text(chance)]}
        run = replace(model, run=new_id(), name=some_text(chance), losses=losses, metrics=metrics)
        store.create_record(path := run_path(run.run), run)
        content = Path(store.full_path(path)).read_bytes()
        assert (row_copies.read(content) is None) == (steps == 10_000)
        (from_columns,) = Run.from_table(parquet.decode(content, path))
        assert json.dumps(store.run(run.run).to_json()) == json.dumps(from_columns.to_json())
        assert json.dumps(from_columns.metrics) == json.dumps(metrics) and store.run(run.run).started == run.started


def test_no_flipped_bit_passes_for_a_run(store):
    run = add_run(store)
    path, chance = store.full_path(run_path(run.run)), random.Random(0)
    size = Path(path).stat().st_size
    for offset in (*chance.sample(range(size), 150), *range(size - 8, size)):
        flip(path, offset, bit := chance.randrange(8))
        with pytest.raises(DamagedFileError):
            store.run(run.run)
        flip(path, offset, bit)


def rewritten(content, node):
    """Change a column as another tool would, which keeps the footer's values and renews the checksum."""
    table, file = pq.read_table(io.BytesIO(content)), io.BytesIO()
    with parquet.table_writer(file, table.schema) as writer:
        writer.write_table(table.set_column(table.column_names.index("node"), "node", pa.array([node])))
        writer.add_key_value_metadata(
            {row_copies.KEY: pq.read_metadata(io.BytesIO(content)).metadata[b"trainprint-row"]}
        )
    return file.getvalue()


def test_columns_that_were_rewritten_count_and_the_old_copy_does_not(store):
    path = Path(store.full_path(run_path((run := add_run(store)).run)))
    path.write_bytes(rewritten(path.read_bytes(), "renamed"))
    assert store.run(run.run).node == "renamed"


def test_an_archive_whose_copy_says_something_else_is_refused(store, tmp_path):
    run = add_run(store)
    assert cli(store, "export", run.run, "-o", tmp_path / "good.zip").code == 0
    with zipfile.ZipFile(tmp_path / "good.zip") as good, zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        for member in good.infolist():
            content = good.read(member)
            if member.filename == run_path(run.run):
                file = io.BytesIO(row_copies.bind(rewritten(content, "renamed")))
                parquet._fill_in_checksum(file)
                content = file.getvalue()
            bad.writestr(member, content)
    other = Store(tmp_path / "other")
    assert "the copy in its footer differ" in cli(other, "import", tmp_path / "bad.zip").err
    assert cli(other, "import", tmp_path / "good.zip").code == 0
