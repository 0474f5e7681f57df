"""Converts a table's values into the cells of an output file."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trainprint.superbench.table import Floats

Cell = float | str | None


def cell_rows(
    values: Floats,
    rows: Sequence[int],
    columns: Sequence[int],
    texts: Mapping[int, Mapping[int, str]],
    missing: str | None = None,
) -> Iterator[list[Cell]]:
    """Yield each row's cells. Whole-number columns become integers, and infinity text, as JSON and Excel lack it."""
    block = values[np.ix_(np.array(rows, int), np.array(columns, int))]
    is_finite = np.isfinite(block)
    is_whole = (~is_finite | ((block == np.floor(block)) & (np.abs(block) <= 2**53))).all(axis=0)
    positions = {column: position for position, column in enumerate(columns)}
    for row, numbers, finite in zip(rows, block, is_finite, strict=True):
        cells = numbers.tolist()
        for position in (is_whole & finite).nonzero()[0].tolist():
            cells[position] = int(cells[position])
        for position in (~finite).nonzero()[0].tolist():
            cells[position] = missing if math.isnan(cells[position]) else repr(cells[position])
        for column, text in texts.get(row, {}).items():
            if column in positions:
                cells[positions[column]] = text
        yield cells
