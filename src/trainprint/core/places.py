"""Where a run trained, and where two runs first differ."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

MIN_ELEMENTS_FOR_A_FLIP = 200
"""In a smaller tensor, a change of code may move a single bit by chance."""
WHOLE_MODEL = "(model)"
"""What the root of the first model is called, since its own path is empty."""


@dataclass(frozen=True)
class Device:
    """A run that failed before it reached its device knows only the name, or nothing."""

    name: str | None = None
    model: str | None = None
    uuid: str | None = None
    pci: str | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields.get("name"), fields.get("model"), fields.get("uuid"), fields.get("pci"))

    def to_json(self) -> dict[str, str | None]:
        if self.model or self.uuid or self.pci:
            return dict(vars(self))
        return {"name": self.name} if self.name else {}

    @property
    def is_accelerator(self) -> bool:
        return self.name not in (None, "cpu")

    @property
    def key(self) -> str | None:
        """What tells a node's devices apart. torch's names shift with the allocation, and when a card is lost."""
        return f"{self.uuid} {self.pci}" if self.uuid else self.pci or self.name

    @property
    def possible_keys(self) -> tuple[str | None, ...]:
        """The keys that this device has in records which know less of it, and its own."""
        return None, self.name, self.pci, self.key


@dataclass(frozen=True)
class DeviceFault:
    """What a run showed, with no baseline or peer, to be wrong with its hardware."""

    reason: str
    nodes: list[str] = field(default_factory=list)
    """The hosts of the ranks that had the fault. It is empty where that is the run's own node."""
    device: Device | None = None
    """It is None where that is the run's own device."""
    is_shared: bool = False
    """It lies between the ranks, as in a link, so any one of `nodes` may be the cause."""
    place: "Divergence | None" = None
    is_planted: bool = False

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        device = None if fields["device"] is None else Device.from_json(fields["device"])
        place = fields["place"] and Divergence.from_json(fields["place"])
        return cls(fields["reason"], fields["nodes"], device, fields["is_shared"], place, fields["is_planted"])

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "device": self.device and self.device.to_json(),
            "place": self.place and self.place.to_json(),
        }


@dataclass(frozen=True)
class Rank:
    """One process of a run, and the names of the files that hold its trace and its generators' states."""

    rank: int
    host: str
    fingerprint: str
    tensors: int
    trace: str
    rng: str
    device: Device | None = None
    """It is set only where the run has several ranks."""
    role: Literal["server"] | None = None
    final_state: str | None = None
    """The trace of every model's weights as the process ended. Only a user's own training loop has one."""
    step_settings: str | None = None
    """The file of each step's learning rates, loss scale and modes. Only a user's own training loop has one."""

    @property
    def traces(self) -> list[str]:
        return [self.trace, self.final_state] if self.final_state else [self.trace]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        if "device" in known:
            known["device"] = Device.from_json(known["device"])
        return cls(**known)

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {"device": self.device.to_json() if self.device else None}
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class _FlatJson:
    """It passes over the fields that a later release may have added."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Divergence(_FlatJson):
    """The first tensor that differs."""

    step: int
    rank: int
    kind: str
    tensor: str
    index: list[int] | None
    """It is None unless the digests single out one element."""
    bit: int | None
    """It counts from the element's least significant bit, and is None unless exactly one flipped."""
    host: str | None = None

    def describe(self, *, with_rank: bool = False) -> str:
        parts = [f"step {self.step}"]
        if with_rank:
            parts.append(f"rank {self.rank} on {self.host}")
        parts.append(f"{self.kind.replace('_', ' ')} '{self.tensor}'")
        if self.index:
            parts.append(f"element {self.index}")
        if self.bit is not None:
            parts.append(f"bit {self.bit}")
        return ", ".join(parts)


@dataclass(frozen=True)
class FirstNonfinite(_FlatJson):
    """The first tensor whose NaN or infinity went on to the loss or the weights."""

    step: int
    rank: int
    kind: str
    tensor: str
    is_exact: bool
    """It is False where the steps before were not measured, so that it may have begun in one of them."""

    def describe(self, *, with_rank: bool = False) -> str:
        rank = f" on rank {self.rank}" if with_rank else ""
        tensor = "the loss" if self.kind == "loss" else f"{self.kind.replace('_', ' ')} '{self.tensor}'"
        return f"step {self.step}{'' if self.is_exact else ' or before'}{rank}, in {tensor}"


class Flip(StrEnum):
    """How clearly a difference of one bit in one element points to hardware. A change of code moves many elements."""

    CLEAR = "clear"
    LOWEST_BIT = "lowest_bit"
    """A rounding that fell the other way looks the same, though it seldom strikes one element alone."""
    WEAK = "weak"
    """The tensor is small, or its numbers are so coarse that one element often changes alone."""


@dataclass(frozen=True)
class ReplicaSplit:
    """The first place at which ranks that must hold the same bits did not."""

    divergence: Divergence
    suspects: list[int]
    """The ranks that differ from the majority, or all of them where there is no majority."""
    unlike: str | None = None
    """How the ranks' platforms differ, if they do."""
    flip: Flip | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        flip = Flip(fields["flip"]) if fields.get("flip") else None
        return cls(Divergence.from_json(fields), fields["suspects"], fields["unlike"], flip)

    def to_json(self) -> dict[str, Any]:
        return self.divergence.to_json() | {"suspects": self.suspects, "unlike": self.unlike, "flip": self.flip}


def step_of_nonfinite_loss(losses: Iterable[float | None], first_step: int) -> int | None:
    """Return the first step whose loss is NaN or infinite. A step may have no loss."""
    numbered = enumerate(losses, first_step)
    return next((step for step, loss in numbered if loss is not None and not math.isfinite(loss)), None)


def describe_first_nonfinite(place: FirstNonfinite, ranks: int) -> str:
    return f"The first NaN or infinity is at {place.describe(with_rank=ranks > 1)}."
