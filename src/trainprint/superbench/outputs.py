"""Writes the output files of the `result` commands, with SuperBench's names and layouts."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from trainprint.core.errors import UsageError
from trainprint.core.files import atomic_write
from trainprint.superbench.cells import Cell, cell_rows
from trainprint.superbench.diagnosis import Diagnosis
from trainprint.superbench.markup import heading, table_lines
from trainprint.superbench.names import format_names, is_deterministic
from trainprint.superbench.summary import Figure, rounded
from trainprint.superbench.table import ResultTable

_JSON_NAMES = {
    "Accept": "diagnosis/accept",
    "Number Of Issues": "diagnosis/issue_num",
    "Category": "diagnosis/category",
    "Defective Details": "diagnosis/issue_details",
}
_RESERVED_NAMES = {"index", *_JSON_NAMES, *_JSON_NAMES.values()}


class DiagnosisSheet:
    """The rows and columns of a diagnosis, shared by all output formats."""

    def __init__(self, table: ResultTable, diagnosis: Diagnosis, output_all: bool, warnings: list[str]) -> None:
        self.table, self.diagnosis, self._output_all = table, diagnosis, output_all
        judgements = diagnosis.judgements
        listed = [row for row, judgement in enumerate(judgements) if judgement.verdict != "accepted"]
        if output_all:
            self.rows, columns = list(range(len(judgements))), list(range(len(table.metrics)))
        else:
            self.rows = sorted(
                listed, key=lambda row: (",".join(judgements[row].categories), judgements[row].details), reverse=True
            )
            columns = sorted(diagnosis.functions, key=table.metrics.__getitem__)
        if reserved := [table.metrics[column] for column in columns if table.metrics[column] in _RESERVED_NAMES]:
            warnings.append(
                f"The data's {format_names(reserved)} is left out of the output, which has its own of that name."
            )
        self._columns = [column for column in columns if table.metrics[column] not in _RESERVED_NAMES]
        self._verdict_is_last = output_all and not listed
        titles = list(_JSON_NAMES)[0 if output_all else 2 :]
        metrics = [table.metrics[column] for column in self._columns]
        self.header = ["index", *metrics, *titles] if self._verdict_is_last else ["index", *titles, *metrics]
        # The table's column at each position that holds a metric.
        self.metric_at = dict(enumerate(self._columns, 1 if self._verdict_is_last else 1 + len(titles)))

    def is_variance(self, position: int) -> bool:
        return not self._output_all and self.diagnosis.functions.get(self.metric_at.get(position, -1)) == "variance"

    def cells(self, missing: str | None) -> Iterator[list[Cell]]:
        values = self.table.values if self._output_all else self.diagnosis.judged
        rows = cell_rows(values, self.rows, self._columns, self.table.texts, missing)
        for row, cells in zip(self.rows, rows, strict=True):
            found = self.diagnosis.judgements[row]
            verdict: list[Cell] = [",".join(found.categories) or missing, found.details or missing]
            if self._output_all:
                verdict = [found.verdict == "accepted", found.issues, *verdict]
            yield [found.node, *cells, *verdict] if self._verdict_is_last else [found.node, *verdict, *cells]


def write_diagnosis(sheet: DiagnosisSheet, folder: Path, file_format: str, digits: int) -> Path:
    path = folder / f"diagnosis_summary.{_extension(file_format)}"
    if file_format == "excel":
        with _output_file(path) as draft:
            _diagnosis_workbook(sheet, draft)
    elif file_format == "json":
        write_text(path, _json_array(sheet))
    elif file_format == "jsonl":
        names = [*sheet.header[1:], "index"]
        records = (dict(zip(names, [*cells[1:], cells[0]], strict=True)) for cells in sheet.cells("N/A"))
        write_text(path, (json.dumps(record) + "\n" for record in records))
    else:
        write_text(path, table_lines(sheet.header, _rounded_cells(sheet, digits), file_format) if sheet.rows else ())
    return path


def write_summary(table: ResultTable, summary: Mapping[str, list[Figure]], folder: Path, file_format: str) -> Path:
    path = folder / f"results-summary.{_extension(file_format)}"
    if file_format == "excel":
        with _output_file(path) as draft:
            _summary_workbook(table, summary, draft)
    else:
        write_text(path, _summary_lines(summary, file_format))
    return path


def write_baseline(baseline: Mapping[str, str], folder: Path) -> Path:
    path = folder / "baseline.json"
    lines = (f"  {json.dumps(name)}: {number}" for name, number in baseline.items())
    write_text(path, ["{\n", ",\n".join(lines), "\n}"])
    return path


def _extension(file_format: str) -> str:
    return "xlsx" if file_format == "excel" else file_format


@contextmanager
def _output_file(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            yield draft
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def write_text(path: Path, pieces: Iterable[str]) -> None:
    with _output_file(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)


def _json_array(sheet: DiagnosisSheet) -> Iterator[str]:
    """Yield indented JSON. The separators do the indenting, since `indent` would turn off the fast encoder."""
    names = [_JSON_NAMES.get(name, name) for name in sheet.header]
    encode = json.JSONEncoder(separators=(",\n        ", ": ")).encode
    for number, cells in enumerate(sheet.cells("N/A")):
        yield ",\n" if number else "[\n"
        yield f"    {{\n        {encode(dict(zip(names, cells, strict=True)))[1:-1]}\n    }}"
    yield "\n]" if sheet.rows else "[]"


def _rounded_cells(sheet: DiagnosisSheet, digits: int) -> Iterator[list[Cell]]:
    selected = [position for position, column in sheet.metric_at.items() if column in sheet.diagnosis.functions]
    percentages = [position for position in selected if sheet.is_variance(position)]
    measured = [p for p in selected if not sheet.is_variance(p) and not is_deterministic(sheet.header[p])]
    for cells in sheet.cells("N/A"):
        for position in percentages:
            if isinstance(cell := cells[position], int | float):
                cells[position] = f"{rounded(cell * 100.0, digits)}%"
        for position in measured:
            if isinstance(cell := cells[position], float):
                cells[position] = rounded(cell, digits)
        yield cells


def _summary_lines(summary: Mapping[str, list[Figure]], file_format: str) -> Iterator[str]:
    for category, figures in summary.items():
        yield heading(category, file_format)
        rows = [(metric, statistic, "" if value is None else value) for metric, statistic, value in figures]
        yield from table_lines(("metric", "statistics", "values"), rows, file_format)
        yield "\n"


def _diagnosis_workbook(sheet: DiagnosisSheet, path: Path) -> None:
    from trainprint.superbench.workbook import exact_positions, workbook_with_raw_data, write_row

    with workbook_with_raw_data(path, sheet.table) as book:
        worksheet = book.add_worksheet("Not Accept")
        red = {"bg_color": "#FFC7CE", "font_color": "#9C0006"}
        percent = {"num_format": "0.00%"}
        styles = {False: (None, book.add_format(red)), True: (book.add_format(percent), book.add_format(percent | red))}
        choices = [styles[sheet.is_variance(position)] for position in range(len(sheet.header))]
        exact = frozenset(position for position in exact_positions(sheet.header) if not sheet.is_variance(position))
        write_row(worksheet, 0, [None, *sheet.header[1:]])
        for number, (row, cells) in enumerate(zip(sheet.rows, sheet.cells(None), strict=True), 1):
            violations = sheet.diagnosis.violations[row].tolist()
            chosen = [
                pair[at in sheet.metric_at and violations[sheet.metric_at[at]]] for at, pair in enumerate(choices)
            ]
            write_row(worksheet, number, cells, chosen, exact)


def _summary_workbook(table: ResultTable, summary: Mapping[str, list[Figure]], path: Path) -> None:
    from trainprint.superbench.workbook import workbook_with_raw_data, write_row

    with workbook_with_raw_data(path, table) as book:
        worksheet, first = book.add_worksheet("Summary"), 0
        for category, figures in summary.items():
            if len(figures) > 1:
                worksheet.merge_range(first, 0, first + len(figures) - 1, 0, "")
            for offset, figure in enumerate(figures):
                exact = frozenset([3] if is_deterministic(figure.metric) else [])
                write_row(worksheet, first + offset, [None if offset else category, *figure], exact=exact)
            first += len(figures)
