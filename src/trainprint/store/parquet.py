"""Plain Parquet files that carry a format version and a checksum of every byte, the footer included.

The checksum is the SHA-256 of the file with the checksum's own 64 characters read as zeros.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from trainprint.errors import DamagedFileError, StoreError

FORMAT = 1
_LABEL_KEY = "trainprint"
_BLANK = b"0" * 64
_LABEL = re.compile(rb"trainprint-format=(\d{1,6});sha256=([0-9a-f]{64})")
_CHUNK_BYTES = 1 << 22


class NewerFormatError(StoreError):
    """A later release wrote the file."""


@contextmanager
def table_writer(file: BinaryIO, schema: pa.Schema, *, keep_arrow_schema: bool = False) -> Iterator[pq.ParquetWriter]:
    """`file` must be open for reading and writing."""
    with pq.ParquetWriter(
        file, schema, compression="zstd", write_statistics=False, store_schema=keep_arrow_schema
    ) as writer:
        yield writer
        writer.add_key_value_metadata({_LABEL_KEY: f"trainprint-format={FORMAT};sha256={_BLANK.decode()}"})
    found = _find_label(file)
    assert found is not None
    checksum = _checksum(file, found[2])
    file.seek(found[2])
    file.write(checksum)
    file.flush()


def encode(table: pa.Table, *, keep_arrow_schema: bool = False) -> bytes:
    file = io.BytesIO()
    with table_writer(file, table.schema, keep_arrow_schema=keep_arrow_schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def decode(content: bytes, name: str, columns: list[str] | None = None) -> pa.Table:
    verify(io.BytesIO(content), name)
    try:
        return pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DamagedFileError(f"{name} is damaged: {error}") from error


def verify(file: BinaryIO, name: str) -> None:
    found = _find_label(file)
    if found is None:
        raise DamagedFileError(f"{name} is damaged: it is cut short, or has lost its checksum")
    version, stated, offset = found
    if _checksum(file, offset) != stated:
        raise DamagedFileError(f"{name} is damaged: its checksum is wrong")
    if version > FORMAT:
        raise NewerFormatError(
            f"{name} has format {version}, and this release reads up to format {FORMAT}: upgrade trainprint"
        )


def _find_label(file: BinaryIO) -> tuple[int, bytes, int] | None:
    """The version, the stated checksum, and where in the file that checksum stands."""
    size = file.seek(0, os.SEEK_END)
    if size < 12:
        return None
    file.seek(size - 8)
    footer_start = size - 8 - int.from_bytes(file.read(4), "little")
    if footer_start < 0:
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
