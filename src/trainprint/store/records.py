"""The records that the store holds: runs, baselines and verdicts."""

import functools
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

import pyarrow as pa

from trainprint.core.context import Context
from trainprint.core.diff_result import Diff
from trainprint.core.findings import Finding, not_ignored
from trainprint.core.guard_result import GuardResult
from trainprint.core.places import (
    Device,
    DeviceFault,
    Divergence,
    FirstNonfinite,
    Rank,
    ReplicaSplit,
    describe_first_nonfinite,
    step_of_nonfinite_loss,
)
from trainprint.core.platform import Changes, Platform
from trainprint.core.probe_result import ProbeResult
from trainprint.core.verdict import Next, Recurrence, Verdict
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.store.columns import JSON, TIME, Choice, Json, Record

Status = Literal["complete", "incomplete", "crashed", "timed_out", "unavailable"]
ID_PATTERN = r"\d{8}-\d{6}-\d{3}[0-9a-f]{8}"


def new_id() -> str:
    """Return a unique id that starts with the time in UTC, so that ids sort by time."""
    return id_floor(datetime.now(UTC)) + secrets.token_hex(4)


def id_floor(time: datetime) -> str:
    """Return text that sorts before every id made at `time` or later."""
    return f"{time.astimezone(UTC):%Y%m%d-%H%M%S}-{time.microsecond // 1000:03}"


def time_of(record_id: str) -> float:
    """Return the timestamp that an id starts with, or 0 if that is no date."""
    try:
        return datetime.fromisoformat(f"{record_id[:8]}T{record_id[9:15]}.{record_id[16:19]}Z").timestamp()
    except ValueError:
        return 0


@dataclass(frozen=True)
class Run(Record):
    """One training on one node."""

    run: str
    name: str
    node: str
    started: datetime
    status: Status
    workload: WorkloadSpec
    platform: Platform
    fingerprint: str | None = None
    """The hash of all digests. It is None when nothing was recorded."""
    last_step: int = 0
    ranks: list[Rank] = field(default_factory=list)
    device: Device = field(default_factory=Device)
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
    replica_split: ReplicaSplit | None = None
    context: Context | None = None
    """It is None for a run of the first release."""
    findings: list[Finding] | None = None
    """It is None for a run that an earlier release stored, which was never examined."""
    first_nonfinite: FirstNonfinite | None = None
    device_fault: DeviceFault | None = None
    """It makes the run `corrupt`, whatever its status and its bits."""
    probe: ProbeResult | None = None
    failed_nodes: list[str] = field(default_factory=list)
    """Where the ranks ran that crashed or hung first. A node that was cut off has no entry in `ranks`."""
    guard: GuardResult | None = None
    """It is set for a live job that was guarded. Such a run has no trace."""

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
        "workload": Json(WorkloadSpec, is_shared=True),
        "platform": Json(Platform, is_shared=True),
        "device": Json(Device.from_json),
        "ranks": Json(lambda ranks: [Rank.from_json(rank) for rank in ranks]),
        **dict.fromkeys(("metrics", "epochs", "notes", "settings", "failed_nodes"), JSON),
        "replica_split": Json(ReplicaSplit.from_json),
        "context": Json(Context.from_json),
        "first_nonfinite": Json(FirstNonfinite.from_json),
        "device_fault": Json(DeviceFault.from_json),
        "probe": Json(ProbeResult.from_json),
        "guard": Json(GuardResult.from_json),
        "findings": Json(Finding.list_from_json),
    }

    @property
    def complete(self) -> bool:
        return self.status == "complete"

    @functools.cached_property
    def nodes(self) -> list[str]:
        """The nodes that the run trained on."""
        hosts = list(dict.fromkeys([*(rank.host for rank in self.ranks), *self.failed_nodes]))
        return hosts if len(hosts) > 1 else [self.node]

    @functools.cached_property
    def lead_node(self) -> str:
        """The one node under which the run is filed. The first release joined a run's hosts with commas in `node`."""
        return self.nodes[0] if self.node == ",".join(self.nodes) else self.node

    @property
    def is_users_code(self) -> bool:
        """A script, a loop or a workload of the user's own can take its settings from anywhere."""
        return self.workload.is_script or any(":" in name for name in self.platform)

    def is_drill(self, divergence: Divergence | None) -> bool:
        """Say whether a planted fault explains the difference. One that began before it was planted is real."""
        if self.device_fault:
            return self.device_fault.is_planted
        planted_step = (self.settings or {}).get("fault", {}).get("step") or 0
        return self.faulted and (divergence is None or divergence.step >= planted_step)

    @property
    def timed_steps(self) -> list[float]:
        """The step times after the warm-up."""
        return self.step_times_ms[(self.settings or {}).get("warmup", 1) :] or self.step_times_ms

    @property
    def reported_findings(self) -> list[Finding]:
        """The findings, without those that the run's own `check.ignore` silences."""
        return not_ignored(self.findings, (self.settings or {}).get("check", {}).get("ignore", ()))

    @property
    def where_nonfinite(self) -> str:
        """A sentence on a run that holds NaN or infinity."""
        if place := self.first_nonfinite:
            return describe_first_nonfinite(place, self.workload.ranks)
        step = step_of_nonfinite_loss(self.losses, self.first_step)
        return f"There is NaN or infinity in {'the weights' if step is None else f'the loss, first at step {step}'}."

    def rank(self, number: int) -> Rank:
        return next(rank for rank in self.ranks if rank.rank == number)

    @property
    def unfit_as_baseline(self) -> str | None:
        """Why this run cannot be a baseline, or None if it can."""
        if self.workload.is_probe:
            return "it is a run of the probe, whose right answers are known"
        if self.guard:
            return "it is a guarded job, which has no fingerprint"
        if self.device_fault:
            return "its device showed a fault"
        if not self.complete:
            return f"its status is {self.status}"
        if self.faulted:
            return "a fault was planted in it"
        if self.dry:
            return "it is a dry run"
        if self.replica_split:
            return f"its replicas disagree, from step {self.replica_split.divergence.step} on"
        return "it holds NaN or infinity" if self.nonfinite else None


@dataclass(frozen=True)
class Baseline(Record):
    """The run that one platform is compared with, and the move that made it the baseline."""

    workload: WorkloadSpec
    platform: Platform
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
    by: str | None = None
    """The account under which the move was made. Earlier releases did not record it."""
    extends: dict[str, Any] | None = None
    """In the first row of a file that holds only a move's changes: to what, and without which rows."""

    NEWEST_FORMAT: ClassVar[int] = 2
    COLUMNS: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("name", "run", "fingerprint", "node", "action", "reason", "by"), pa.string()),
        "provisional": pa.bool_(),
        "moved": TIME,
        "number": pa.int64(),
        "restores": pa.int64(),
        "extends": JSON,
        "workload": Json(WorkloadSpec, is_shared=True),
        "platform": Json(Platform, is_shared=True),
    }

    @property
    def key(self) -> str:
        return self.workload.key

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "extends"}


@dataclass(frozen=True)
class Check(Record):
    """A verdict, with the runs behind it."""

    check: str
    checked: datetime
    verdict: Verdict
    next: Next
    exit_code: int
    reason: str
    name: str
    node: str
    run: str | None = None
    rerun: str | None = None
    baseline: str | None = None
    recurrence: Recurrence | None = None
    fingerprint: str | None = None
    device: Device = field(default_factory=Device)
    changes: Changes = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    divergence: Divergence | None = None
    expectations: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    report: str | None = None
    soak: dict[str, Any] | None = None
    suspects: list[str] = field(default_factory=list)
    """The nodes that the evidence points to."""
    drill: bool = False
    """The fault was planted, so the verdict never stands against the node."""
    workload_key: str | None = None
    """It tells apart the workloads of one name, such as those of a sweep over precisions."""
    hosts: list[str] = field(default_factory=list)
    """All the nodes of a run that had several. The verdict counts for each, unless it is `corrupt`."""
    diff: Diff | None = None
    """For a drift from a calibrated baseline, which kind it is."""
    findings: list[Finding] = field(default_factory=list)

    COLUMNS: ClassVar[dict[str, Any]] = {
        "check": pa.string(),
        "verdict": Choice(Verdict),
        "recurrence": Choice(Recurrence),
        "next": Choice(Next),
        **dict.fromkeys(("reason", "name", "node", "run", "rerun", "baseline", "fingerprint", "report"), pa.string()),
        "checked": TIME,
        "exit_code": pa.int64(),
        "device": Json(Device.from_json),
        **dict.fromkeys(("changes", "metrics"), JSON),
        "divergence": Json(Divergence.from_json),
        **dict.fromkeys(("expectations", "notes", "soak", "suspects", "hosts"), JSON),
        "drill": pa.bool_(),
        "workload_key": pa.string(),
        "diff": Json(Diff.from_json),
        "findings": Json(Finding.list_from_json),
    }

    @property
    def headline(self) -> str:
        return f"{self.verdict} ({self.recurrence})" if self.recurrence else self.verdict
