"""Finds the header, the sentences and the labels in a grid, or says what is ambiguous."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.text import quote
from trainprint.datasets.grids import Grid, Row

Column = str | int | None
"""A column's name, its position counted from 1, or None to detect it."""

_USUAL_NAMES = {
    "text": ("sentence", "text", "review", "content", "utterance"),
    "label": ("label", "labels", "class", "target", "category", "sentiment", "acceptability"),
}
_MISSING_LABELS = ("", "n/a", "#n/a", "nan", "null", "\\n")
_NUMBER = re.compile(r"[+-]?\d{1,18}(?:[.,]\d*)?(?:[eE][+-]?\d{1,2})?")
_SUMMARY_WORDS = ("total", "totals", "grand total", "sum")
_MAX_TITLE_ROWS = 20
_ROWS_SAMPLED = 1_000


class Example(NamedTuple):
    row: Row
    text: str
    label: int | str


def find_examples(grid: Grid, text_column: Column, label_column: Column) -> list[Example]:
    grid = _split_off_named_header(grid, text_column, label_column)
    table = [row for row in grid.rows[:_ROWS_SAMPLED] if len(row.cells) > 1]
    if not grid.rows:
        raise UsageError(f"{grid.path} has a header and no rows.")
    if not table:
        raise grid.error(grid.rows[0], "expected a sentence and a label, separated by a tab, a comma or a semicolon.")
    width = len(grid.names) if grid.names else Counter(len(row.cells) for row in table).most_common(1)[0][0]
    text = _chosen_column(grid, "text", text_column, width)
    label = _chosen_column(grid, "label", label_column, width)
    if text is None:
        text = _guess_text_column(grid, table, [column for column in range(width) if column != label])
    if label is None:
        label = _guess_label_column(grid, table, width, text)
    if text == label:
        raise UsageError(f"data.text_column and data.label_column both mean column {text + 1} of {grid.path}.")
    rows = grid.rows if grid.names else _drop_title_and_header(grid, text, label)
    examples = [_read_example(grid, row, text, label, width) for row in rows]
    _require_one_kind_of_label(grid, examples)
    _require_no_summary_row(grid, examples)
    _require_no_swallowed_rows(grid, examples, label, width)
    return examples


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip(" \"'#")


def _split_off_named_header(grid: Grid, text_column: Column, label_column: Column) -> Grid:
    """Take the row that names both columns as the header, and drop any title rows above it."""
    if grid.names is not None:
        return grid
    asked = {_normalize_name(column) for column in (text_column, label_column) if isinstance(column, str)}
    for index, row in enumerate(grid.rows[:_MAX_TITLE_ROWS]):
        names = [_normalize_name(cell) for cell in row.cells]
        is_first = all(len(above.cells) == 1 for above in grid.rows[:index])
        has_usual = [any(name in usual for name in names) for usual in _USUAL_NAMES.values()]
        if len(names) > 1 and (all(has_usual) or (is_first and asked.intersection(names))):
            # Concatenated files repeat their header.
            rows = [below for below in grid.rows[index + 1 :] if below.cells != row.cells]
            return replace(grid, names=row.cells, rows=rows)
    return grid


def _chosen_column(grid: Grid, role: str, setting: Column, width: int) -> int | None:
    """Return the column that the setting selects, or else the one with a usual name, or None."""
    if isinstance(setting, int):
        if not 1 <= setting <= width:
            raise UsageError(f"data.{role}_column={setting}, but {grid.path} has columns 1 to {width}.")
        return setting - 1
    wanted = _USUAL_NAMES[role] if setting is None else (_normalize_name(setting),)
    found = [column for column, name in enumerate(grid.names or []) if _normalize_name(name) in wanted]
    if len(found) > 1:
        raise _ambiguous(grid, role, found)
    if not found and setting is not None:
        names = grid.names or next(row.cells for row in grid.rows if len(row.cells) > 1)
        raise UsageError(
            f"{grid.path} has no column {quote(setting)} (data.{role}_column).{did_you_mean(setting, names)} "
            f"It starts with {', '.join(map(quote, names[:20]))}. Give a name, or a position counted from 1."
        )
    return found[0] if found else None


def _ambiguous(grid: Grid, role: str, columns: list[int]) -> UsageError:
    choices = [f"{column + 1} ({quote(grid.names[column])})" if grid.names else f"{column + 1}" for column in columns]
    return UsageError(
        f"{grid.path}: cannot tell which column holds the {role}; it could be {' or '.join(choices[:20])}. "
        f"Set data.{role}_column to its name, or to its position counted from 1."
    )


def _guess_text_column(grid: Grid, table: list[Row], columns: list[int]) -> int:
    columns = [column for column in columns if any(row.cell(column) for row in table)] or columns
    if len(columns) == 1:
        return columns[0]
    prose = [column for column in columns if sum(" " in row.cell(column) for row in table) >= len(table) / 2]
    if len(prose) != 1:
        raise _ambiguous(grid, "text", prose or columns)
    return prose[0]


def _guess_label_column(grid: Grid, table: list[Row], width: int, text: int) -> int:
    values = {column: [row.cell(column) for row in table] for column in range(width) if column != text}
    # CoLA's columns are source, label, the author's mark and sentence.
    if (width, text) == (4, 3) and not grid.names:
        is_binary = [sum(_parse_label(value) in (0, 1) for value in values[n]) > len(table) / 2 for n in range(3)]
        if is_binary == [False, True, False]:
            return 1
    filled = [column for column, cells in values.items() if sum(map(bool, cells)) > len(cells) / 2]
    repeating = [column for column in filled if len(set(values[column])) < len(table)]
    candidates = filled if len(filled) == 1 else repeating
    if len(candidates) != 1:
        raise _ambiguous(grid, "label", candidates or list(values))
    return candidates[0]


def _drop_title_and_header(grid: Grid, text: int, label: int) -> list[Row]:
    """Drop leading rows that cannot be samples, from a file whose header has no known names."""
    start = next(index for index, row in enumerate(grid.rows) if len(row.cells) > 1)
    first, *rest = grid.rows[start:]
    labels = {_parse_label(row.cell(label)) for row in rest}
    own = _parse_label(first.cell(label))
    could_be_name = re.fullmatch(r"[\w-]+(?: [\w-]+){0,2}", first.cell(text))
    if rest and could_be_name and isinstance(own, str) and own not in labels:
        if own in _USUAL_NAMES["label"] or all(isinstance(other, int) for other in labels):
            return rest
        raise grid.error(
            first,
            f"this could be a header or a sample. If it is a header, set data.label_column={quote(first.cell(label))}; "
            "if not, add a header that names the columns 'sentence' and 'label'.",
        )
    for title in grid.rows[:start]:
        if text == 0 or _parse_label(title.cells[0]) in labels:
            raise grid.error(title, "this could be a title or half a sample. Complete it, or remove it.")
    return [first, *rest]


def _parse_label(cell: str) -> int | str:
    """Normalise a label, so that it stays one class when a spreadsheet turns 1 into 1.0 or true into TRUE."""
    cell = cell.strip("\"' ")
    if _NUMBER.fullmatch(cell) and (number := Decimal(cell.replace(",", "."))) == int(number):
        return int(number)
    return " ".join(cell.casefold().split())


def _read_example(grid: Grid, row: Row, text: int, label: int, width: int) -> Example:
    if len(row.cells) > width:
        cause = f"{len(row.cells)} cells where {width} are expected. Quote a sentence that holds {grid.delimiter!r}."
        raise grid.error(row, cause)
    if not row.cell(text):
        raise grid.error(row, f"no sentence in column {text + 1}.")
    value = _parse_label(row.cell(label))
    if value in _MISSING_LABELS:
        raise grid.error(row, f"no label in column {label + 1}.")
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        raise grid.error(row, f"the label {quote(value)} is a fraction. A label is a whole number or a word.")
    return Example(row, row.cell(text), value)


def _require_one_kind_of_label(grid: Grid, examples: list[Example]) -> None:
    numbers = [example for example in examples if isinstance(example.label, int)]
    words = [example for example in examples if isinstance(example.label, str)]
    if numbers and words:
        odd, usual = (words[0], "whole numbers") if len(words) <= len(numbers) else (numbers[0], "words")
        raise grid.error(odd.row, f"the label is {quote(str(odd.label))}, but the other labels are {usual}.")


def _require_no_summary_row(grid: Grid, examples: list[Example]) -> None:
    *others, last = examples
    if _normalize_name(last.text).rstrip(":") in _SUMMARY_WORDS and all(other.label != last.label for other in others):
        raise grid.error(last.row, f"{quote(last.text)} looks like a spreadsheet's sum, not a sample. Remove the row.")


def _require_no_swallowed_rows(grid: Grid, examples: list[Example], label: int, width: int) -> None:
    """Refuse a file in which two stray quotes may have merged the rows between them into one cell."""
    if grid.delimiter is None:
        return
    labels = {example.label for example in examples}
    for example in examples:
        lines = grid.delimiter.join(example.row.cells).split("\n")
        if len(lines) == 1:
            continue
        parts = [line.split(grid.delimiter) for line in lines]
        if sum(len(cells) == width and _parse_label(cells[label]) in labels for cells in parts) > 1:
            last = example.row.line + len(lines) - 1
            cause = f"a quote opens here and closes on line {last}, so these could be one sample or several."
            raise grid.error(example.row, f"{cause} Remove the quote, or the line breaks.")
