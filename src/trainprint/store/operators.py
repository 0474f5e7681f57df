"""The steps that `explain` has traced. Each is stored only if its replay gave the bits of its run."""

import json
from typing import Any

import pyarrow as pa

from trainprint.store import parquet
from trainprint.store.store import Store

Operators = list[dict[str, Any]]


def add_traced_step(store: Store, run_id: str, step: int, by_rank: dict[int, Operators]) -> str:
    """Return the path of the file."""
    rows = [
        {"rank": rank, "operator": row["operator"], "details": json.dumps(row)}
        for rank, operators in sorted(by_rank.items())
        for row in operators
    ]
    store.files.create(_path(run_id, step), parquet.encode(pa.Table.from_pylist(rows)))
    return store.full_path(_path(run_id, step))


def read_traced_step(store: Store, run_id: str, step: int) -> dict[int, Operators] | None:
    if not store.files.exists(_path(run_id, step)):
        return None
    by_rank: dict[int, Operators] = {}
    for row in store.read_table(_path(run_id, step)).to_pylist():
        by_rank.setdefault(row["rank"], []).append(json.loads(row["details"]))
    return by_rank


def _path(run_id: str, step: int) -> str:
    return f"operators/{run_id}/step-{step}.parquet"
