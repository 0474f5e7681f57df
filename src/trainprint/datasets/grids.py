"""Reads TSV, CSV, JSON Lines and Parquet as a grid: rows of text cells, each row with its line number."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trainprint.core.errors import UsageError
from trainprint.core.json_objects import json_objects
from trainprint.datasets.files import MAX_FILE_BYTES, read_bytes, read_data_text

MAX_COLUMNS = 1_000
MAX_ROWS = 10_000_000

# On a tie the earlier delimiter wins, since sentences contain commas more often than tabs.
_DELIMITERS = "\t;|,"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Grid:
    path: Path
    rows: list[Row]
    names: list[str] | None = None
    """The column names, once they are known. JSON and Parquet always have them."""
    delimiter: str | None = None
    unit: str = "line"

    def error(self, row: Row, cause: str) -> UsageError:
        return UsageError(f"{self.path}, {self.unit} {row.line}: {cause}")


def read_grid(path: Path) -> Grid:
    """Read a file of any supported format. Its content helps to tell which, since files are often misnamed."""
    raw = read_bytes(path)
    if raw.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        grid = _read_parquet(path, raw)
    else:
        text = read_data_text(path)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*+\[?\s*+\{\s*+"', text)
        grid = _read_json(path, text) if is_json else _read_delimited(path, text)
    if not grid.rows:
        raise UsageError(f"{path} has no rows.")
    _require_size(path, len(grid.rows), max(len(row.cells) for row in grid.rows))
    return grid


def _require_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise UsageError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Use a part of it.")
    if columns > MAX_COLUMNS:
        raise UsageError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")


def _read_delimited(path: Path, text: str) -> Grid:
    if declared := re.match(r'"?sep=(.)"?\n', text):
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _regularity(text[: 2**20], candidate))
    return Grid(path, list(islice(_split_rows(text, delimiter), MAX_ROWS + 1)), delimiter=delimiter)


def _regularity(text: str, delimiter: str) -> float:
    """Return the share of the first rows that this delimiter splits into the same number of cells, two or more."""
    widths = Counter(len(row.cells) for row in islice(_split_rows(text, delimiter), 200))
    return max((count / widths.total() for width, count in widths.items() if width > 1), default=0.0)


def _split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank, without their trailing empty cells.

    The csv module either honours every opening quote, so that a stray one swallows the rows after it, or none.
    Here a cell is quoted only if its closing quote ends it, and any other quote is text.
    """
    mark = re.escape(delimiter)
    cell_pattern = re.compile(rf'(?: *+"((?:[^"]++|"")*+)" *+|([^{mark}\n]*+))({mark}|\n|\Z)')
    line, first_line, cells = 1, 1, []
    for match in cell_pattern.finditer(text):
        quoted, plain, end = match.groups()
        if quoted is not None:
            line += quoted.count("\n")
            plain = quoted.replace('""', '"')
        cells.append(plain.strip())
        if end != delimiter:
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(first_line, cells)
            line += 1
            first_line, cells = line, []


def _read_json(path: Path, text: str) -> Grid:
    columns: dict[str, int] = {}
    rows: list[Row] = []
    for record in islice(json_objects(path, text), MAX_ROWS + 1):
        cells = {columns.setdefault(key, len(columns)): _as_cell(value) for key, value in record.pairs}
        _require_size(path, len(rows), len(columns))
        rows.append(Row(record.line, [cells.get(column, "") for column in range(len(columns))]))
    return Grid(path, rows, names=list(columns))


def _read_parquet(path: Path, raw: bytes) -> Grid:
    try:
        file = pq.ParquetFile(pa.BufferReader(raw))
        _require_size(path, file.metadata.num_rows, len(file.schema_arrow))
        unpacked = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        if unpacked > MAX_FILE_BYTES:
            raise UsageError(f"{path} unpacks to {unpacked:,} bytes; the limit is {MAX_FILE_BYTES:,}.")
        table = file.read()
        columns = [[_as_cell(value) for value in column.to_pylist()] for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from error
    rows = [Row(number, list(cells)) for number, cells in enumerate(zip(*columns, strict=True), start=1)]
    return Grid(path, rows, names=table.column_names, unit="row")


def _as_cell(value: Any) -> str:
    """Convert a value to text. A list or an object cannot be a sentence or a label, so it counts as empty."""
    if value is None or isinstance(value, list | tuple | dict):
        return ""
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
