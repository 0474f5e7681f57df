"""The table of nodes by metrics that every `result` command works on, built from files or from the store."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.json_objects import JsonObject, json_objects
from trainprint.superbench.names import is_deterministic

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_MAX_ROWS = 1_000_000
_MAX_METRICS = 100_000
_MAX_CELLS = 50_000_000
_MAX_NAME_CHARACTERS = 1000
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.ASCII)
_MISSING_WORDS = {"", "n/a", "na", "null", "none"}


@dataclass(frozen=True)
class ResultTable:
    nodes: list[str]
    """The node of each row. A node with several runs has several rows."""
    metrics: list[str]
    values: Floats
    """NaN where a value is missing, or is not a number."""
    texts: dict[int, dict[int, str]]
    """The cells that are not numbers, by row and then by column."""
    unusable: dict[int, str]
    """For each column that holds such a cell, the error to raise if a rule selects it."""

    def numbers(self, columns: Sequence[int]) -> Floats:
        for column in columns:
            if column in self.unusable:
                raise UsageError(self.unusable[column])
        return self.values[:, columns]


class TableBuilder:
    """Collects runs into a table. A node's runs from different sources share a row if they share no metric."""

    def __init__(self) -> None:
        self._nodes: list[str] = []
        self._columns: dict[str, int] = {}
        self._runs: list[tuple[int, NDArray[np.intp], Sequence[float]]] = []
        self._texts: dict[int, dict[int, str]] = {}
        self._unusable: dict[int, str] = {}
        self._latest: dict[str, tuple[int, str, NDArray[np.intp]]] = {}
        self._names: Sequence[str] = ()
        self._layout = np.empty(0, np.intp)

    def add(self, node: str, names: Sequence[str], values: Sequence[Any], *, source: str, place: str) -> None:
        """Add one run. `source` names its file or store, and `place` locates the run in error messages."""
        if names != self._names:
            self._layout, self._names = self._lay_out(names, place), names
        row = self._row(_checked_name(node, place), source)
        if len(self._nodes) > _MAX_ROWS or len(self._nodes) * len(self._columns) > _MAX_CELLS:
            raise UsageError(f"{place}: beyond the limit of {_MAX_ROWS:,} runs, or {_MAX_CELLS:,} runs x metrics.")
        try:
            numbers = array("d", values)
            is_plain = not (np.abs(np.frombuffer(numbers)) >= 2**53).any()
        except (TypeError, OverflowError):
            is_plain = False
        if not is_plain:
            cells = zip(self._layout.tolist(), names, values, strict=True)
            numbers = array("d", [v if type(v) is float else self._read(row, c, n, v, place) for c, n, v in cells])
        self._runs.append((row, self._layout, numbers))

    def build(self) -> ResultTable:
        values = np.full((len(self._nodes), len(self._columns)), np.nan)
        for row, layout, numbers in self._runs:
            values[row, layout] = numbers
        return ResultTable(self._nodes, list(self._columns), values, self._texts, self._unusable)

    def _lay_out(self, names: Sequence[str], place: str) -> NDArray[np.intp]:
        columns = self._columns
        names = [name if name in columns else _checked_name(name, place) for name in names]
        if len(set(names)) < len(names):
            raise UsageError(f"{place}: {Counter(names).most_common(1)[0][0]!r} is given twice.")
        layout = [columns.setdefault(name, len(columns)) for name in names]
        if len(columns) > _MAX_METRICS:
            raise UsageError(f"{place}: beyond the limit of {_MAX_METRICS:,} metrics.")
        return np.array(layout, np.intp)

    def _row(self, node: str, source: str) -> int:
        row, earlier_source, filled = self._latest.get(node, (0, source, self._layout))
        if earlier_source != source and len(filled) and len(self._layout) and not np.isin(self._layout, filled).any():
            self._latest[node] = (row, source, np.concatenate([filled, self._layout]))
            return row
        self._latest[node] = (len(self._nodes), source, self._layout)
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _read(self, row: int, column: int, name: str, value: Any, place: str) -> float:
        try:
            return to_number(name, value)
        except ValueError as error:
            self._unusable.setdefault(column, f"{place}: {error}")
            self._texts.setdefault(row, {})[column] = _as_text(value)
            return math.nan


def to_number(name: str, value: Any) -> float:
    """Convert a value to a float, or to NaN if it is missing. Raise ValueError if it is not a number."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text in _MISSING_WORDS:
            return math.nan
        if len(text) < 400 and _NUMBER.fullmatch(text):
            value = int(text) if text.lstrip("+-").isdigit() else float(text)
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        raise ValueError(f"{name} is {_as_text(value)[:60]!r}, not a number such as 1234.5.")
    if isinstance(value, int) and (value.bit_length() > 1023 or (is_deterministic(name) and float(value) != value)):
        raise ValueError(f"{name} is too large an integer for a float to hold exactly, so unequal ones could pass.")
    return float(value)


def read_data_files(paths: Iterable[Path], builder: TableBuilder) -> None:
    """Add the runs in SuperBench's results-summary.jsonl files."""
    for path in paths:
        record = None
        for record in json_objects(path):
            node, names, values = _split(record)
            builder.add(node, names, values, source=str(path), place=record.place())
        if record is None:
            raise UsageError(f"{path} holds no results.")


def _split(record: JsonObject) -> tuple[str, tuple[str, ...], tuple[Any, ...]]:
    names, values = record.names, record.values
    if names.count("node") != 1:
        hint = "" if "node" in names else did_you_mean("node", names[:1000])
        raise UsageError(f"{record.place()}: each object needs one 'node', the name of its machine.{hint}")
    at = names.index("node")
    if type(values[at]) not in (str, int) or not str(values[at]).strip():
        raise UsageError(f"{record.place('node')}: 'node' must be the machine's name, not {_as_text(values[at])!r}.")
    return str(values[at]), names[:at] + names[at + 1 :], values[:at] + values[at + 1 :]


def _checked_name(name: str, place: str) -> str:
    if len(name) > _MAX_NAME_CHARACTERS:
        raise UsageError(f"{place}: {name[:40]!r}... is longer than {_MAX_NAME_CHARACTERS:,} characters.")
    return _as_text(name.strip())


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "[...]" if isinstance(value, list) else "{...}"
    return str(value).encode(errors="backslashreplace").decode()
