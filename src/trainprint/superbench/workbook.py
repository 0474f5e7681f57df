"""Writes Excel workbooks a row at a time. Text never becomes a formula or a link."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xlsxwriter

from trainprint.core.errors import UsageError
from trainprint.superbench.cells import Cell, cell_rows
from trainprint.superbench.names import is_deterministic
from trainprint.superbench.table import ResultTable

_MAX_COLUMNS = 16_384
_MAX_ROWS = 1_048_576
_MAX_CELL_CHARACTERS = 32_000


@contextmanager
def workbook_with_raw_data(path: Path, table: ResultTable) -> Iterator[Any]:
    with path.open("wb") as file, xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True}) as book:
        sheet = book.add_worksheet("Raw Data")
        write_row(sheet, 0, [None, *table.metrics])
        exact = exact_positions(["", *table.metrics])
        rows = cell_rows(table.values, range(len(table.nodes)), range(len(table.metrics)), table.texts)
        for number, (node, cells) in enumerate(zip(table.nodes, rows, strict=True), 1):
            write_row(sheet, number, [node, *cells], exact=exact)
        yield book


def exact_positions(header: Sequence[str]) -> frozenset[int]:
    return frozenset(position for position, name in enumerate(header) if is_deterministic(name))


def write_row(
    sheet: Any, row: int, cells: Sequence[Cell], styles: Sequence[Any] = (), exact: frozenset[int] = frozenset()
) -> None:
    """Write one row. At the `exact` positions, a number that Excel's 15 digits would change is written as text."""
    if len(cells) > _MAX_COLUMNS or row >= _MAX_ROWS:
        raise UsageError(f"Excel holds {_MAX_COLUMNS:,} columns and {_MAX_ROWS:,} rows. Choose another format.")
    for column, cell in enumerate(cells):
        style = styles[column] if styles else None
        if cell is None or cell == "":
            continue
        if isinstance(cell, bool):
            sheet.write_boolean(row, column, cell, style)
        elif isinstance(cell, str):
            sheet.write_string(row, column, _fitted(cell), style)
        elif not math.isfinite(cell) or (column in exact and float(f"{cell:.15g}") != cell):
            sheet.write_string(row, column, repr(cell), style)
        else:
            sheet.write_number(row, column, cell, style)


def _fitted(text: str) -> str:
    if len(text) > _MAX_CELL_CHARACTERS:
        return f"{text[:_MAX_CELL_CHARACTERS]}... (cut to fit the cell; the other formats hold it all)"
    # XlsxWriter would take this for its own rich-text XML, and write it unescaped.
    return f"{text} " if text.startswith("<r>") and text.endswith("</r>") else text
