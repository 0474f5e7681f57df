"""What the store holds, and its columns. Mappings whose keys vary are JSON text."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa

Status = Literal["complete", "incomplete", "crashed", "timed_out", "unavailable"]
JSON = "json"
TIME = pa.timestamp("us", "UTC")
ID_PATTERN = r"\d{8}-\d{6}-\d{3}[0-9a-f]{8}"


def new_id() -> str:
    """Sorts by time, and tells it to the millisecond, in UTC."""
    return id_floor(datetime.now(UTC)) + secrets.token_hex(4)


def id_floor(time: datetime) -> str:
    """Text that sorts before every id made at `time` or later."""
    return f"{time.astimezone(UTC):%Y%m%d-%H%M%S}-{time.microsecond // 1000:03}"


def key_of(fields: Mapping[str, Any]) -> str:
    """Unset fields are left out, so that a setting added by a later release moves no key."""
    known = {name: value for name, value in fields.items() if value is not None}
    return hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Record:
    """One row of a Parquet file."""

    COLUMNS: ClassVar[dict[str, Any]]

    @classmethod
    def to_table(cls, records: Sequence[Self]) -> pa.Table:
        columns = {}
        for name, kind in cls.COLUMNS.items():
            values = [getattr(record, name) for record in records]
            if kind is JSON:
                columns[name] = pa.array([json.dumps(value) for value in values], pa.string())
            elif kind == pa.string():
                # A name from a command line may hold bytes that are not UTF-8.
                columns[name] = pa.array([value and value.encode(errors="backslashreplace") for value in values], kind)
            else:
                columns[name] = pa.array(values, kind)
        return pa.table(columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> list[Self]:
        """A column that the file lacks takes its default, and one that this release lacks is passed over."""
        return [
            cls(
                **{
                    name: json.loads(value) if cls.COLUMNS[name] is JSON else value
                    for name, value in row.items()
                    if name in cls.COLUMNS
                }
            )
            for row in table.to_pylist()
        ]

    def to_json(self) -> dict[str, Any]:
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in values.items()}


@dataclass(frozen=True)
class Run(Record):
    """One training on one node."""

    run: str
    name: str
    node: str
    started: datetime
    status: Status
    workload: dict[str, Any]
    platform: dict[str, Any]
    fingerprint: str | None
    """None when nothing was recorded."""
    last_step: int
    ranks: list[dict[str, Any]]
    """For each: `rank`, `host`, `fingerprint`, the number of `tensors`, and the names of its `trace` and `rng`."""
    device: dict[str, Any] = field(default_factory=dict)
    first_step: int = 1
    error: str | None = None
    losses: list[float | None] = field(default_factory=list)
    """One a step, from `first_step`; None where no loss was seen."""
    step_times_ms: list[float] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    nonfinite: bool = False
    faulted: bool = False
    dry: bool = False
    rerun_of: str | None = None
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] | None = None
    """What a replay needs; None for a run recorded in the user's own loop."""
    replica_split: dict[str, Any] | None = None
    """Where ranks that must hold the same bits first did not: a divergence, its `suspects`, and `unlike` platforms."""

    COLUMNS: ClassVar[dict[str, Any]] = {
        "run": pa.string(),
        "name": pa.string(),
        "node": pa.string(),
        "started": TIME,
        "status": pa.string(),
        "error": pa.string(),
        "fingerprint": pa.string(),
        "first_step": pa.int64(),
        "last_step": pa.int64(),
        "nonfinite": pa.bool_(),
        "faulted": pa.bool_(),
        "dry": pa.bool_(),
        "rerun_of": pa.string(),
        "losses": pa.list_(pa.float64()),
        "step_times_ms": pa.list_(pa.float64()),
        **dict.fromkeys(("workload", "platform", "device", "ranks", "metrics", "epochs", "notes", "settings"), JSON),
        "replica_split": JSON,
    }

    @property
    def complete(self) -> bool:
        return self.status == "complete"

    @property
    def unfit_as_baseline(self) -> str | None:
        """Why no other run may be held to this one."""
        if not self.complete:
            return f"its status is {self.status}"
        if self.faulted:
            return "a fault was planted in it"
        if self.dry:
            return "it is a dry run"
        if self.replica_split:
            return f"its replicas disagree, from step {self.replica_split['step']} on"
        return "it holds NaN or infinity" if self.nonfinite else None


@dataclass(frozen=True)
class Baseline(Record):
    """The run that one platform is held to, and the move that made it so."""

    workload: dict[str, Any]
    platform: dict[str, Any]
    name: str
    run: str
    fingerprint: str
    node: str
    provisional: bool
    action: str
    """create, inherit, confirm, promote, import or rollback. A rollback's row notes the move, and is no baseline."""
    reason: str
    moved: datetime
    number: int
    """Of the move, counted from 1 within the workload."""
    restores: int | None = None
    """For a rollback, the move whose state it brought back."""

    COLUMNS: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("name", "run", "fingerprint", "node", "action", "reason"), pa.string()),
        "provisional": pa.bool_(),
        "moved": TIME,
        "number": pa.int64(),
        "restores": pa.int64(),
        "workload": JSON,
        "platform": JSON,
    }

    @property
    def key(self) -> str:
        return key_of(self.workload)


@dataclass(frozen=True)
class Check(Record):
    """A verdict, with the runs behind it."""

    check: str
    checked: datetime
    verdict: str
    next: str
    exit_code: int
    reason: str
    name: str
    node: str
    run: str | None = None
    rerun: str | None = None
    baseline: str | None = None
    recurrence: str | None = None
    fingerprint: str | None = None
    device: dict[str, Any] = field(default_factory=dict)
    changes: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    divergence: dict[str, Any] | None = None
    expectations: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    report: str | None = None
    soak: dict[str, Any] | None = None

    COLUMNS: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("check", "verdict", "recurrence", "next", "reason", "name", "node"), pa.string()),
        **dict.fromkeys(("run", "rerun", "baseline", "fingerprint", "report"), pa.string()),
        "checked": TIME,
        "exit_code": pa.int64(),
        **dict.fromkeys(("device", "changes", "metrics", "divergence", "expectations", "notes", "soak"), JSON),
    }
