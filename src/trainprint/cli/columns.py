"""Prints a table of any length, as text or as JSON. It works on whole columns, since a row at a time is too slow."""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from rich.cells import cell_len

from trainprint.cli.tables import cell

_BATCH_ROWS = 20_000
_MAX_WIDTH = 48
"""A longer cell shifts the rest of its own row, and leaves the other rows as they are."""
_PLAIN = r"\A[-+:. ,0-9A-Za-z]{1,100}\z"


def print_columns(table: pa.Table) -> None:
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        headed = pa.concat_arrays([pa.array([name]), *column.cast(pa.string()).chunks])
        if _is_plain(headed):
            columns.append(pc.ascii_rpad(headed, min(pc.max(pc.binary_length(headed)).as_py(), _MAX_WIDTH)))
        else:
            columns.append(_by_distinct_value(headed, _padded))
    lines = pc.ascii_rtrim(pc.binary_join_element_wise(*columns, "  "), " ")
    for text in _joined(lines, "\n"):
        print(text)


def print_json_rows(table: pa.Table) -> None:
    """Print what `print_json` would for a list of the table's rows."""
    if not table:
        return print("[]", flush=True)
    for start in range(0, len(table), _BATCH_ROWS):
        pieces: list[Any] = []
        for name, column in zip(table.column_names, table.slice(start, _BATCH_ROWS).columns, strict=True):
            values, key = column.combine_chunks(), f"{',' if pieces else '  {'}\n    {json.dumps(name)}: "
            if values.type == pa.string() and _is_plain(values):
                pieces += [f'{key}"', values, '"']
            else:
                pieces += [key, _by_distinct_value(values, lambda distinct: list(map(json.dumps, distinct)))]
        sys.stdout.write(",\n" if start else "[\n")
        sys.stdout.writelines(_joined(pc.binary_join_element_wise(*pieces, "\n  }", ""), ",\n"))
    return print("\n]", flush=True)


def _is_plain(texts: pa.Array) -> bool:
    """Say whether no text needs an escape."""
    return not texts.null_count and pc.all(pc.match_substring_regex(texts.unique(), _PLAIN)).as_py()


def _by_distinct_value(values: pa.Array, convert: Callable[[list[Any]], list[str]]) -> pa.Array:
    encoded = values.dictionary_encode("encode")
    return pa.array(convert(encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _padded(values: list[Any]) -> list[str]:
    cells = list(map(cell, values))
    width = min(max(map(cell_len, cells)), _MAX_WIDTH)
    return [text + " " * (width - cell_len(text)) for text in cells]


def _joined(lines: pa.Array, separator: str) -> Iterator[str]:
    for start in range(0, len(lines), _BATCH_ROWS):
        yield separator.join(lines.slice(start, _BATCH_ROWS).to_pylist())
