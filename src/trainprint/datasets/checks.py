"""Checks prepared data with Great Expectations before any training."""

import sys
from collections.abc import Sequence

import pyarrow as pa

from trainprint.core import gx
from trainprint.core.errors import UsageError
from trainprint.core.gx import Expectation, within
from trainprint.core.settings import Settings
from trainprint.datasets.cache import PreparedData, prepared_data
from trainprint.datasets.prepared import column_values, describe
from trainprint.store.store import Store


def checked_data(settings: Settings, store: Store) -> PreparedData | None:
    return prepared_data(settings, store, lambda table: require_good_data(table, settings.expectations.data))


def require_good_data(table: pa.Table, user_expectations: Sequence[Expectation]) -> None:
    import pandas as pd

    description = describe(table)
    frame = pd.DataFrame({name: table[name].to_numpy() for name in ("split", "label")})
    suite: list[Expectation] = [
        {"type": "expect_table_row_count_to_be_between", "min_value": 2},
        {"type": "expect_column_distinct_values_to_contain_set", "column": "split", "value_set": ["train"]},
        {"type": "expect_column_unique_value_count_to_be_between", "column": "label", "min_value": 2},
        *within("label", 0, len(description.labels) - 1),
    ]
    if description.vocabulary_size is not None:
        tokens = column_values(table, "tokens")
        frame["length"], frame["largest_token"] = table["length"].to_numpy(), tokens.max(axis=1)
        suite += [*within("length", 1, tokens.shape[1]), *within("largest_token", 1, description.vocabulary_size - 1)]
    if "dense" in table.column_names:
        frame["largest_dense"] = abs(column_values(table, "dense")).max(axis=1).astype("float64")
        suite += within("largest_dense", 0, sys.float_info.max)
    for outcome in gx.validate("data", frame, [*suite, *user_expectations]):
        if not outcome.success:
            raise UsageError(f"the data set '{description.name}' fails {outcome}")
