"""What a training process is told to record and to impose.

It travels as JSON and needs only the standard library, since a user's script may run in another environment.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trainprint.core.experiment import Experiment

KINDS = ("input", "activation", "loss", "local_gradient", "gradient", "weight", "buffer", "optimizer", "rng")
# Set for every process of a job to the job's folder. It also marks them, so that none is left behind.
JOB_VARIABLE = "TRAINPRINT_JOB"
# Stored runs hold these words, which tell the comparison that some of their activations could not be recorded.
COMPILED_NOTE = "Left out: the inputs and activations inside torch.compile, where watching would change the graph."
GRAPH_NOTE = "Left out: the activations inside CUDA graphs, whose replays call no module."
UNSEEN_ACTIVATION_NOTES = frozenset({COMPILED_NOTE, GRAPH_NOTE})
# These move the bits. All are recorded, unset too: a field that a run lacks would count as no change.
NUMERIC_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NCCL_ALGO",
    "NCCL_NVLS_ENABLE",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
)


@dataclass(frozen=True)
class Plan:
    folder: str
    """Where the spools go."""
    kinds: list[str] = field(default_factory=lambda: list(KINDS))
    every: int = 1
    check_frequency: int = 20
    first_step: int = 1
    last_step: int | None = None
    seed: int | None = None
    hash_seed: int | None = None
    deterministic_algorithms: bool = False
    threads: int | None = None
    pin_threads: bool = False
    """Ignore the script's own choice of thread count."""
    fault: dict[str, Any] | None = None
    operators: dict[str, Any] | None = None
    """`step`: digest every operator of that step; `sample`: with some elements; `keep`: save that [rank, position].

    With `nonfinite`, the kind of the first such tensor, the operators are searched for its origin instead. With
    `from_start`, so are those before the step.
    """
    measured_steps: list[int] | None = None
    """The first and the last of some steps that keep norms, whatever `check_frequency` is."""
    sketches: dict[str, Any] | None = None
    """`rung`: sketch the training as it is, or in fp64; `noise`: add noise of this relative size, if it is not 0."""
    experiment: Experiment | None = None

    first_run_started: float | None = None
    """In a repeat of a job, when its first run began, in seconds since the epoch."""

    def save(self) -> None:
        Path(self.folder, "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        return cls(**json.loads(Path(folder, "plan.json").read_text()))
