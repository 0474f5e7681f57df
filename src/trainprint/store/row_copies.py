"""A copy of a record's one row, kept in its file's footer.

Decoding a Parquet column has a fixed cost, so a run's 30 columns take ten times as long as this copy does. A fleet
check reads a run for every device. The columns stay what other readers use, and what counts if the two could differ.
"""

import base64
import json
import re
import zlib
from datetime import datetime
from typing import Any

import pyarrow as pa

from trainprint.store.json_text import parse_json

KEY = "trainprint-row"
_MAX_BYTES = 1 << 15
"""In a larger record the values outweigh the fixed cost."""
_BLANK = "00000000"
_COPY = re.compile(rb"columns-crc32=([0-9a-f]{8});row=([A-Za-z0-9+/=]+);")


def text_of(table: pa.Table) -> str | None:
    """Return the footer's value for a table of one row, with a blank for `bind`."""
    if table.nbytes > _MAX_BYTES:
        return None
    return f"columns-crc32={_BLANK};row={base64.b64encode(zlib.compress(_as_json(table))).decode()};"


def bind(content: bytes) -> bytes:
    """Tie the copy to the bytes of the columns. A tool that rewrites them may carry the footer's values over."""
    found = _COPY.search(content, _footer_start(content))
    return content[: found.start(1)] + _crc(content) + content[found.end(1) :] if found else content


def read(content: bytes) -> dict[str, Any] | None:
    """Return the row, with its times as text, or None if the file has no copy of its present columns."""
    try:
        row = parse_json(_unpacked(content) or "null")
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def differs(content: bytes, table: pa.Table) -> bool:
    """Say whether the file, which holds `table`, has a copy that says something else."""
    return (row := read(content)) is not None and (len(table) != 1 or json.dumps(row).encode() != _as_json(table))


def _as_json(table: pa.Table) -> bytes:
    row = {name: _value(column) for name, column in zip(table.column_names, table.columns, strict=True)}
    return json.dumps(row, default=repr).encode()


def _value(column: pa.ChunkedArray) -> Any:
    value = column[0].as_py()
    return value.isoformat() if isinstance(value, datetime) else value


def _unpacked(content: bytes) -> bytes | None:
    found = _COPY.search(content, _footer_start(content))
    if found is None or found[1] != _crc(content):
        return None
    try:
        # JSON spells a byte with at most six.
        return zlib.decompressobj().decompress(base64.b64decode(found[2]), 8 * _MAX_BYTES)
    except zlib.error:
        return None


def _crc(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(memoryview(content)[: _footer_start(content)])


def _footer_start(content: bytes) -> int:
    return len(content) - 8 - int.from_bytes(content[-8:-4], "little")
