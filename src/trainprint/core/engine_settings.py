"""The `engine.*` settings: where a workload runs, and on how many ranks."""

import shutil
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trainprint.core.allocation import find_allocation

MAX_RANKS = 4096
_Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS, strict=True)]
_Amount = Annotated[int, Field(ge=1, le=10**6, strict=True)]
# These end up on lines of a batch script.
_Word = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f\x7f]*$")]
_Option = Annotated[str, Field(pattern=r"^[a-z][a-z_-]{0,63}$")]
_OWN_SETTINGS = {
    "single": (),
    "ddp": ("nodes", "node_rank", "rendezvous"),
    "ps": ("workers", "servers", "strategy", "sync_every"),
    "mpi": ("hostfile", "folder"),
    "slurm": ("nodes", "folder", "executor", "partition", "gpus_per_node", "minutes", "nodelist", "sbatch"),
}
_SYNC_EVERY = {"half_async": 2, "geo": 4}


class EngineSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: Literal["single", "ddp", "ps", "mpi", "slurm"] = "single"
    ranks: _Ranks = 1
    nodes: _Ranks = 1
    node_rank: Annotated[int, Field(ge=0, strict=True)] = 0
    rendezvous: Annotated[str, Field(max_length=300)] | None = None
    workers: _Ranks | None = None
    servers: _Ranks | None = None
    strategy: Literal["sync", "async", "half_async", "geo"] | None = None
    sync_every: _Amount | None = None
    hostfile: Path | None = None
    folder: Path | None = None
    executor: Literal["slurm", "local"] = "slurm"
    partition: _Word | None = None
    gpus_per_node: _Ranks | None = None
    minutes: _Amount = 60
    nodelist: _Word | None = None
    sbatch: dict[_Option, bool | _Word] = Field(default_factory=dict, max_length=100)

    @model_validator(mode="after")
    def _require_sense(self) -> Self:
        for name, item in type(self).model_fields.items():
            is_foreign = name not in ("name", "ranks", *_OWN_SETTINGS[self.name])
            if is_foreign and getattr(self, name) != item.get_default(call_default_factory=True):
                raise ValueError(f"engine.{name} is no setting of engine={self.name}")
        if self.name == "single" and self.ranks > 1:
            raise ValueError(f"engine=single is one process. For engine.ranks={self.ranks}, use engine=ddp")
        if self.ranks % self.nodes:
            raise ValueError(f"engine.ranks={self.ranks} does not divide by engine.nodes={self.nodes}")
        if self.name == "ddp":
            self._require_a_rendezvous()
        if self.name == "ps":
            self._require_roles()
        return self

    def _require_a_rendezvous(self) -> None:
        if self.node_rank >= self.nodes:
            raise ValueError(f"engine.node_rank={self.node_rank} must be below engine.nodes={self.nodes}")
        if (self.nodes > 1) != (self.rendezvous is not None):
            raise ValueError("several hosts need both engine.nodes and engine.rendezvous=HOST:PORT")
        host, _, port = (self.rendezvous or "").rpartition(":")
        if self.rendezvous is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"engine.rendezvous={self.rendezvous} is not HOST:PORT")

    def _require_roles(self) -> None:
        if self.workers is None or self.servers is None or self.strategy is None:
            raise ValueError("engine=ps needs engine.workers, engine.servers and engine.strategy")
        if self.ranks != self.workers + self.servers:
            raise ValueError("under engine=ps, set engine.workers and engine.servers: the ranks are their sum")
        if (self.sync_every is not None) != (self.strategy in _SYNC_EVERY):
            raise ValueError(f"engine.sync_every goes with half_async and geo, not engine.strategy={self.strategy}")

    @property
    def trainers(self) -> int:
        """The number of ranks that share a batch. They come first, and any servers follow."""
        return self.workers or self.ranks

    @property
    def replicated_kinds(self) -> tuple[str, ...]:
        """The kinds of tensor that all trainers must agree on. BatchNorm's buffers rightly differ."""
        if self.name == "ps":
            return ("weight",) if self.strategy == "sync" else ()
        return ("gradient", "weight", "optimizer")

    def identity(self) -> dict[str, Any]:
        """Return the engine's settings that decide the bits. The launcher is not one of them."""
        if self.name == "ps":
            return {"parallelism": "ps", **{f"engine.{name}": getattr(self, name) for name in _OWN_SETTINGS["ps"]}}
        return {"parallelism": "none" if self.name == "single" else "data"}


def resolve_engine(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in what an engine's YAML file leaves null."""
    engine = dict(given)
    if engine.get("name") == "auto":
        engine["name"] = "single" if engine.get("ranks") == 1 else "ddp"
    if engine.get("name") == "ps" and engine.get("sync_every") is None:
        engine["sync_every"] = _SYNC_EVERY.get(str(engine.get("strategy")))
    if engine.get("ranks") is None:
        engine["ranks"] = _default_ranks(engine)
    for name in ("hostfile", "folder"):
        if isinstance(engine.get(name), str):
            engine[name] = Path(engine[name]).expanduser().absolute()
    return engine


def for_replay(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored run's engine, or local ranks that give the same bits if it cannot be started here."""
    launcher = {"mpi": "mpirun", "slurm": "sbatch"}.get(stored.get("name", ""))
    if stored.get("rendezvous") or (launcher and shutil.which(launcher) is None):
        return {"name": "ddp", "ranks": stored["ranks"]}
    return stored


def _default_ranks(engine: dict[str, Any]) -> int:
    def count(name: str) -> int:
        """Read a count. An invalid one is refused later, under its own name."""
        value = engine.get(name)
        return value if isinstance(value, int) and 0 < value <= MAX_RANKS else 1

    if engine.get("name") == "ps":
        return count("workers") + count("servers")
    if not engine.get("rendezvous") and (allocation := find_allocation()):
        return allocation.size
    if engine.get("gpus_per_node") or count("nodes") > 1:
        return count("nodes") * count("gpus_per_node")
    return 2
