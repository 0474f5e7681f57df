"""Reads and writes the metadata and the columns of a prepared table."""

import json
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PADDING_ID = 0
UNKNOWN_ID = 1
_METADATA_KEY = b"trainprint.data"


@dataclass(frozen=True)
class Description:
    name: str
    """For display only."""
    labels: list[str]
    """What each class is called in the file, by class number."""
    vocabulary_size: int | None = None
    """For sentences: one more than the largest token id."""


def with_description(table: pa.Table, description: Description) -> pa.Table:
    return table.replace_schema_metadata({_METADATA_KEY: json.dumps(asdict(description))})


def describe(table: pa.Table) -> Description:
    return Description(**json.loads(table.schema.metadata[_METADATA_KEY]))


def select_split(table: pa.Table, split: str) -> pa.Table:
    return table.filter(pc.equal(table["split"], split))


def fixed_size_lists(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.reshape(-1)), matrix.shape[1])


def column_values(table: pa.Table, name: str) -> np.ndarray:
    """Copy a column into a writable array. Fixed-size lists become a matrix, and other lists are concatenated."""
    column = table[name].combine_chunks()
    if pa.types.is_fixed_size_list(column.type):
        return np.array(column.flatten()).reshape(len(column), column.type.list_size)
    return np.array(column.flatten() if pa.types.is_list(column.type) else column)
