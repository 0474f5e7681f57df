"""Plain Parquet files that carry a format version and a checksum of every byte, the footer included.

The checksum is the SHA-256 of the file with the checksum's own 64 characters read as zeros.
"""

import hashlib
import io
import os
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.store import row_copies

FORMAT = 1
"""Of every file but a move that holds only its changes. A file has the lowest format that can say what it holds."""
_LABEL_KEY = "trainprint"
_BLANK = b"0" * 64
_LABEL = re.compile(rb"trainprint-format=(\d{1,6});sha256=([0-9a-f]{64})")
_CHUNK_BYTES = 1 << 22
MAX_FOOTER_BYTES = 1 << 27
MAX_GROUP_BYTES = 1 << 28
MAX_GROUP_VALUES = 1 << 25
MAX_RECORD_ROWS = 10_000
_MAX_BATCH_ROWS = 1 << 13
_OPTIONS = {"compression": "zstd", "write_statistics": False}


class NewerFormatError(StoreError):
    """A later release wrote the file."""


@contextmanager
def table_writer(
    file: BinaryIO, schema: pa.Schema, *, keep_arrow_schema: bool = False, version: int = 1
) -> Iterator[pq.ParquetWriter]:
    """Write a Parquet file with its checksum. `file` must be open for reading and writing."""
    with pq.ParquetWriter(file, schema, store_schema=keep_arrow_schema, **_OPTIONS) as writer:
        yield writer
        writer.add_key_value_metadata(_blank_label(version))
    _fill_in_checksum(file)


def encode(
    table: pa.Table, *, keep_arrow_schema: bool = False, rows_per_group: int | None = None, version: int = 1
) -> bytes:
    file = io.BytesIO()
    with table_writer(file, table.schema, keep_arrow_schema=keep_arrow_schema, version=version) as writer:
        writer.write_table(table, rows_per_group)
    return file.getvalue()


def encode_row(table: pa.Table) -> bytes:
    """Encode a table of one row, with a copy of the row that is quick to read."""
    file = io.BytesIO()
    with pq.ParquetWriter(file, table.schema, use_dictionary=False, store_schema=False, **_OPTIONS) as writer:
        writer.write_table(table)
        if copy := row_copies.text_of(table):
            writer.add_key_value_metadata({row_copies.KEY: copy})
        writer.add_key_value_metadata(_blank_label())
    _fill_in_checksum(file := io.BytesIO(row_copies.bind(file.getvalue())))
    return file.getvalue()


def _blank_label(version: int = 1) -> dict[str, str]:
    return {_LABEL_KEY: f"trainprint-format={max(version, FORMAT)};sha256={_BLANK.decode()}"}


def _fill_in_checksum(file: BinaryIO) -> None:
    found = _find_label(file)
    assert found is not None
    checksum = _checksum(file, found[2])
    file.seek(found[2])
    file.write(checksum)
    file.flush()


def decode(content: bytes, name: str, columns: list[str] | None = None) -> pa.Table:
    verify(io.BytesIO(content), name)
    with explained(name):
        return pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(columns, use_threads=False)


def decode_bounded(
    content: bytes,
    name: str,
    max_rows: int,
    columns: list[str] | None = None,
    rows: Sequence[int] | None = None,
    *,
    version: int = 1,
) -> pa.Table:
    """Decode a file, unless it would unpack to a huge table. `rows` chooses some, in ascending order."""
    verify(io.BytesIO(content), name, version)
    with explained(name):
        source = open_bounded(pa.BufferReader(content), name, max_rows=max_rows)
        if source.metadata.num_rows <= 1 and rows is None:
            return source.read(columns, use_threads=False)
        groups, places = (None, None) if rows is None else _locate(source, rows)
        batches, size = [], 0
        for batch in bounded_batches(source, groups, columns):
            batches.append(batch)
            size += batch.nbytes
            if size > MAX_GROUP_BYTES:
                raise DamagedFileError(f"{name} unpacks to more than {MAX_GROUP_BYTES >> 20} MiB")
        table = pa.Table.from_batches(batches, None if batches else source.schema_arrow)
        return table if places is None else table.take(pa.array(places, pa.int64()))


def _locate(source: pq.ParquetFile, rows: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the row groups that hold the rows, which are sorted, and the rows' places within just those groups."""
    groups, places, start, skipped = [], [], 0, 0
    for index in range(source.num_row_groups):
        end = start + source.metadata.row_group(index).num_rows
        if inside := rows[bisect_left(rows, start) : bisect_left(rows, end)]:
            groups.append(index)
            places += [row - skipped for row in inside]
        else:
            skipped += end - start
        start = end
    return groups, places


def open_bounded(file: BinaryIO, name: str, *, max_rows: int) -> pq.ParquetFile:
    source = pq.ParquetFile(file, pre_buffer=False)
    if source.metadata.num_rows > max_rows:
        raise DamagedFileError(f"{name} has more than {max_rows:,} rows")
    for group in map(source.metadata.row_group, range(source.num_row_groups)):
        values = sum(group.column(index).num_values for index in range(group.num_columns))
        if group.total_byte_size > MAX_GROUP_BYTES or values > MAX_GROUP_VALUES:
            raise DamagedFileError(
                f"{name} has a row group of more than {MAX_GROUP_BYTES >> 20} MiB or {MAX_GROUP_VALUES:,} values"
            )
    return source


def bounded_batches(
    source: pq.ParquetFile, groups: list[int] | None = None, names: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Read in batches of bounded size. Dictionary encoding can repeat a very long value in every row."""
    for index in range(source.num_row_groups) if groups is None else groups:
        group = source.metadata.row_group(index)
        columns = map(group.column, range(group.num_columns))
        text = sum(column.total_uncompressed_size for column in columns if column.physical_type == "BYTE_ARRAY")
        rows = max(1, min(_MAX_BATCH_ROWS, MAX_GROUP_BYTES // max(1, text)))
        yield from source.iter_batches(rows, row_groups=[index], columns=names, use_threads=False)


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DamagedFileError(f"{name} is damaged: {error}") from error


def verify(file: BinaryIO, name: str, newest: int = 1) -> None:
    """Check the checksum, and that the format is no later than the `newest` that is known for such a file."""
    found = _find_label(file)
    if found is None:
        raise DamagedFileError(f"{name} is damaged: it is cut short, or has lost its checksum")
    version, stated, offset = found
    if _checksum(file, offset) != stated:
        raise DamagedFileError(f"{name} is damaged: its checksum is wrong")
    if version > (newest := max(newest, FORMAT)):
        raise NewerFormatError(
            f"{name} has format {version}, and this release reads up to format {newest}: upgrade trainprint"
        )


def _find_label(file: BinaryIO) -> tuple[int, bytes, int] | None:
    """Return the format version, the stated checksum, and the offset of that checksum in the file."""
    size = file.seek(0, os.SEEK_END)
    if size < 12:
        return None
    file.seek(size - 8)
    footer_start = size - 8 - int.from_bytes(file.read(4), "little")
    if footer_start < max(0, size - MAX_FOOTER_BYTES):
        return None
    file.seek(footer_start)
    labels = list(_LABEL.finditer(file.read()))
    if not labels:
        return None
    return int(labels[-1][1]), labels[-1][2], footer_start + labels[-1].start(2)


def _checksum(file: BinaryIO, label_offset: int) -> bytes:
    hasher = hashlib.sha256()
    file.seek(0)
    for start in range(0, label_offset, _CHUNK_BYTES):
        hasher.update(file.read(min(_CHUNK_BYTES, label_offset - start)))
    hasher.update(_BLANK + file.read()[len(_BLANK) :])
    return hasher.hexdigest().encode()
