"""Where a recorder sends what it sees: blocks of digests, and a summary of its process."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from trainprint.core.facts import Facts
from trainprint.core.node_names import local_node_name


@dataclass
class Summary:
    """What a process knows about its own training. It is saved again as more is known.

    Only an orderly end sets `status`.
    """

    rank: int = 0
    world_size: int = 1
    local_ranks: int | None = None
    """How many ranks to expect, where the others run on hosts that this job does not see."""
    host: str = field(default_factory=local_node_name)
    status: str | None = None
    """A run's status, or `refused` for a mistake in the settings or the input."""
    error: str | None = None
    device_fault: str | None = None
    """How the device has shown by itself that it is faulty. The run is then `corrupt`, whatever its status."""
    probe: dict[str, Any] | None = None
    """The fields of a `ProbeResult`."""
    probe_script: str | None = None
    """The source of a script that repeats the probe's first wrong answer."""
    first_step: int = 1
    last_step: int = 0
    planned_steps: int | None = None
    platform: dict[str, Any] = field(default_factory=dict)
    device: dict[str, Any] = field(default_factory=dict)
    card: str | None = None
    """The number of the rank's GPU on its host, where the ranks communicate through NCCL."""
    metrics: dict[str, Any] = field(default_factory=dict)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fault_problem: str | None = None
    """Why the fault that was asked for could not be planted."""
    context: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Context`."""
    facts: Facts = field(default_factory=Facts)
    final_state: dict[str, Any] | None = None
    """A block with the weights and buffers of every model, as the process ended."""
    replicas: list[dict[str, Any]] = field(default_factory=list)
    """For each group of `ranks` that this one belongs to, the `weights` that must be the same on all."""
    is_unseen_fork: bool = False
    """The process is a fork of a recording one, and trained. Nothing else is known of it."""
    nonfinite_weights: bool = False
    final_stats: list[list[Any]] = field(default_factory=list)
    """[key, digest, norm, non-finite count] of the state at the end, when the last step was not known in advance."""


class Sink(Protocol):
    def append(self, block: dict[str, Any]) -> None:
        """Take some rows of one step."""

    def save(self, summary: Summary) -> None:
        """Take the summary, in place of any earlier one."""

    def close(self) -> None: ...


@dataclass
class MemorySink:
    blocks: list[dict[str, Any]] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)

    def append(self, block: dict[str, Any]) -> None:
        self.blocks.append(block)

    def save(self, summary: Summary) -> None:
        self.summary = summary

    def close(self) -> None:
        pass
