"""What the guard found in a live job, and how much of the job it checked."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainprint.core.files import atomic_write
from trainprint.core.operators import Distance, Operator
from trainprint.core.places import Device, Divergence
from trainprint.core.verdict import Verdict

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Alarm:
    """One thing that a sensor found."""

    verdict: Verdict
    reason: str
    place: Divergence
    device: Device
    operator: Operator | None = None
    last_clean_step: int | None = None
    suspects: list[str] = field(default_factory=list)
    """Where several ranks may be at fault, their nodes."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        operator = fields["operator"]
        difference = operator and operator["difference"] and Distance(**operator["difference"])
        return cls(
            Verdict(fields["verdict"]),
            fields["reason"],
            Divergence.from_json(fields["place"]),
            Device.from_json(fields["device"]),
            operator and Operator(**operator | {"difference": difference}),
            fields["last_clean_step"],
            fields["suspects"],
        )


@dataclass
class Coverage:
    steps: int = 0
    replayed_steps: int = 0
    operators: int = 0
    """Those of the replayed steps that compute or copy something."""
    replayed_operators: int = 0
    rolled_products: int = 0
    recomputed_operators: int = 0
    replica_checks: int = 0
    left_out: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each reason, how often each operator went unchecked."""

    def leave_out(self, why: str, operator: str) -> None:
        counts = self.left_out.setdefault(why, {})
        counts[operator] = counts.get(operator, 0) + 1

    @property
    def step_share(self) -> float:
        return self.replayed_steps / max(self.steps, 1)

    @property
    def operator_share(self) -> float:
        return self.replayed_operators / max(self.operators, 1)

    @property
    def detectable_faults_per_step(self) -> float | None:
        """Faults that strike a device's operators at random, at least this often, are caught in 19 jobs of 20."""
        whole_steps = self.replayed_steps * self.operator_share
        return -math.log(1 - _CONFIDENCE) / whole_steps if whole_steps else None

    def describe(self) -> dict[str, Any]:
        shares = ("step_share", "operator_share", "detectable_faults_per_step")
        return asdict(self) | {name: getattr(self, name) for name in shares}

    @classmethod
    def merged(cls, ranks: Sequence[Self]) -> Self:
        """Add up the operators of several ranks, which take their steps together."""
        left_out: dict[str, Counter[str]] = {}
        for why, counts in (pair for rank in ranks for pair in rank.left_out.items()):
            left_out.setdefault(why, Counter()).update(counts)
        return cls(
            steps=max((rank.steps for rank in ranks), default=0),
            replayed_steps=min((rank.replayed_steps for rank in ranks if rank.replayed_steps), default=0),
            operators=sum(rank.operators for rank in ranks),
            replayed_operators=sum(rank.replayed_operators for rank in ranks),
            rolled_products=sum(rank.rolled_products for rank in ranks),
            recomputed_operators=sum(rank.recomputed_operators for rank in ranks),
            replica_checks=max((rank.replica_checks for rank in ranks), default=0),
            left_out={why: dict(counts) for why, counts in left_out.items()},
        )


@dataclass
class GuardResult:
    coverage: Coverage = field(default_factory=Coverage)
    alarms: list[Alarm] = field(default_factory=list)
    """A process keeps its first of each verdict."""
    faults: int = 0
    """How many were confirmed, at most one for each step and rank."""
    last_clean_step: int | None = None
    overhead: float | None = None
    """The guard's time over the job's own."""
    turned_off: str | None = None
    """Why the guard stopped before the job did, or missed one of its ranks."""
    notes: list[str] = field(default_factory=list)

    @property
    def alarm(self) -> Alarm | None:
        """The worst one, and of those the earliest."""
        return min(self.alarms, key=lambda each: (each.verdict.position, each.place.step), default=None)

    @property
    def has_checked(self) -> bool:
        return self.turned_off is None and self.coverage.replayed_operators > 0

    @classmethod
    def merged(cls, ranks: Sequence[Self]) -> Self:
        reasons = [rank.turned_off for rank in ranks if rank.turned_off]
        unchecked = sum(1 for rank in ranks if rank.coverage.steps and not rank.coverage.replayed_operators)
        if unchecked and any(rank.has_checked for rank in ranks):
            reasons.append(f"Nothing was replayed in {unchecked:,} of the processes that trained.")
        return cls(
            Coverage.merged([rank.coverage for rank in ranks]),
            [alarm for rank in ranks for alarm in rank.alarms],
            sum(rank.faults for rank in ranks),
            min((rank.last_clean_step for rank in ranks if rank.last_clean_step), default=None),
            max((rank.overhead for rank in ranks if rank.overhead is not None), default=None),
            next(iter(reasons), None),
            list(dict.fromkeys(note for rank in ranks for note in rank.notes)),
        )

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Pass over the fields that a later release may have added."""
        counts = {name: value for name, value in fields["coverage"].items() if name in Coverage.__dataclass_fields__}
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        known["coverage"], known["alarms"] = Coverage(**counts), list(map(Alarm.from_json, fields["alarms"]))
        return cls(**known)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class GuardReport:
    """The file that each guarded process keeps up to date."""

    result: GuardResult
    platform: dict[str, Any]
    device: Device
    positions: dict[str, list[int]] = field(default_factory=dict)
    """For each launcher above the process, its local rank and the number of ranks on its node."""

    SUFFIX = ".report"

    def save(self, folder: str, name: str) -> None:
        with atomic_write(Path(folder, name + self.SUFFIX)) as draft:
            draft.write_text(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        result, device = GuardResult.from_json(fields["result"]), Device.from_json(fields["device"])
        return cls(result, fields["platform"], device, fields["positions"])
