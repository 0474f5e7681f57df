"""How a record becomes a row of a Parquet file, and back. Mappings whose keys vary are stored as JSON text."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Self, cast

import pyarrow as pa

from trainprint.core.findings import Finding
from trainprint.core.places import (
    Rank,
)
from trainprint.store.json_text import parse_json

TIME = pa.timestamp("us", "UTC")
_MAX_SHARED = 32


@dataclass(frozen=True)
class Json:
    """A column of JSON text. `read` builds the field's type from the parsed value."""

    read: Callable[[Any], Any] = lambda value: value
    is_shared: bool = False
    """Records with the same text get the same object, which nobody may change. A fleet's runs have few of them."""


@dataclass(frozen=True)
class Choice:
    """A column of text that holds a member of an enumeration."""

    read: type[StrEnum]


JSON = Json()


@dataclass(frozen=True)
class Record:
    """One row of a Parquet file."""

    COLUMNS: ClassVar[dict[str, Any]]
    NEWEST_FORMAT: ClassVar[int] = 1

    @classmethod
    def to_table(cls, records: Sequence[Self]) -> pa.Table:
        columns = {}
        for name, kind in cls.COLUMNS.items():
            values = [getattr(record, name) for record in records]
            if isinstance(kind, Json):
                columns[name] = pa.array(list(map(_json_text, values)), pa.string())
            elif isinstance(kind, Choice) or kind == pa.string():
                # A name from a command line may hold bytes that are not UTF-8.
                encoded = [value and value.encode(errors="backslashreplace") for value in values]
                columns[name] = pa.array(encoded, pa.string())
            else:
                columns[name] = pa.array(values, kind)
        return pa.table(columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> list[Self]:
        return list(map(cls.from_row, table.to_pylist()))

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Build a record. A missing column takes its default, and an unknown one is ignored."""
        readers = _readers(cast(type, cls))
        return cls(**{name: readers[name](value) for name, value in row.items() if name in readers})

    def to_json(self) -> dict[str, Any]:
        return {name: _plain(getattr(self, name)) for name in self.__dataclass_fields__ if name.islower()}


def _json_text(value: Any) -> str:
    """Most of a verdict's fields are empty, and the encoder is slow to start."""
    return "null" if value is None else "[]" if value == [] else json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list) and value and isinstance(value[0], Rank | Finding):
        return [item.to_json() for item in value]
    return value.to_json() if hasattr(value, "to_json") else value


@functools.cache
def _readers(record: type[Record]) -> dict[str, Callable[[Any], Any]]:
    return {name: _reader(kind) for name, kind in record.COLUMNS.items()}


def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return the function that turns a column's value into the field's."""

    def read_json(text: str) -> Any:
        value = None if text == "null" else parse_json(text)
        return None if value is None else kind.read(value)

    if isinstance(kind, Json):
        return functools.lru_cache(_MAX_SHARED)(read_json) if kind.is_shared else read_json
    if isinstance(kind, Choice):
        return lambda value: None if value is None else kind.read(value)
    if kind == TIME:
        return lambda value: datetime.fromisoformat(value) if isinstance(value, str) else value
    return lambda value: value
