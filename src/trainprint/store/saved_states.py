"""Files that hold the verdicts which still count for each node, so that `health` need not read the history.

A folder in `states/` has one file, or briefly several when writers meet. Each writer merges those that it finds into a
new one, and then deletes them, so no writer loses what another wrote.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow as pa

from trainprint.core.errors import DamagedFileError, StoreError
from trainprint.core.places import Device
from trainprint.core.verdict import Next, Recurrence, Verdict
from trainprint.core.workload_spec import key_of
from trainprint.store import parquet
from trainprint.store.fleets import MAX_ROWS, Clear
from trainprint.store.json_text import parse_json
from trainprint.store.records import Check, new_id
from trainprint.store.store import MAX_RECORD_BYTES, Store

ALL_NODES = "states/all"
"""The folder that fleet checks and clears write to. A verdict on one node goes to that node's own."""
_TEXT_FIELDS = ("check", "exit_code", "reason", "name", "node", "run", "rerun", "report", "suspects", "workload_key")
_ROWS_PER_GROUP = 1000
_TRIES = 5


@dataclass(frozen=True)
class SavedState:
    node: str
    checks: list[Check]
    """Without the evidence behind them."""
    last_clear: Clear | None
    cleared_runs: list[str]


def folder_of(node: str) -> str:
    return f"states/{key_of({'node': node})}"


def state_files(store: Store, folder: str) -> list[str]:
    return [f"{folder}/{name}.parquet" for name in store.ids(folder)]


def read_states(store: Store, folder: str, nodes: Collection[str] | None) -> tuple[list[SavedState], list[str]]:
    """Return the states of the nodes, or of all, and the files that they came from."""
    paths = state_files(store, folder)
    for _ in range(_TRIES):
        with suppress(DamagedFileError):
            return [state for path in paths for state in _read(store, path, nodes)], paths
        # A writer may just have replaced a file.
        paths = state_files(store, folder)
    return [state for path in paths for state in _read(store, path, nodes)], paths


def write_states(store: Store, folder: str, states: Collection[SavedState], in_place_of: Collection[str]) -> None:
    columns = {"node": [_text(state.node) for state in states], "state": [_encode(state) for state in states]}
    table = pa.table(columns, pa.schema(dict.fromkeys(columns, pa.string())))
    store.files.create(f"{folder}/{new_id()}.parquet", parquet.encode(table, rows_per_group=_ROWS_PER_GROUP))
    for path in in_place_of:
        with suppress(StoreError):
            store.files.delete(path)


def _read(store: Store, path: str, nodes: Collection[str] | None) -> list[SavedState]:
    table = parquet.decode_bounded(store.read_bytes(path, MAX_RECORD_BYTES), store.full_path(path), MAX_ROWS)
    try:
        rows = [(row, node) for row, node in enumerate(table["node"].to_pylist()) if nodes is None or node in nodes]
        return [_decode(node, parse_json(table["state"][row].as_py())) for row, node in rows]
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{store.full_path(path)} is damaged: {error}") from error


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _encode(state: SavedState) -> str:
    checks = [
        {name: getattr(check, name) for name in (*_TEXT_FIELDS, "verdict", "next", "recurrence")}
        | {"checked": check.checked.isoformat(), "device": check.device.to_json()}
        for check in state.checks
    ]
    clear = {**state.last_clear.to_json(), "runs": None} if state.last_clear else None
    return json.dumps({"checks": checks, "last_clear": clear, "cleared_runs": state.cleared_runs})


def _decode(node: str, fields: Mapping[str, Any]) -> SavedState:
    checks = [
        Check(
            **{name: check[name] for name in _TEXT_FIELDS},
            checked=datetime.fromisoformat(check["checked"]),
            verdict=Verdict(check["verdict"]),
            next=Next(check["next"]),
            recurrence=check["recurrence"] and Recurrence(check["recurrence"]),
            device=Device.from_json(check["device"]),
        )
        for check in fields["checks"]
    ]
    if clear := fields["last_clear"]:
        clear = Clear(clear["clear"], datetime.fromisoformat(clear["cleared"]), node, clear["reason"], clear["by"], [])
    return SavedState(node, checks, clear, fields["cleared_runs"])
