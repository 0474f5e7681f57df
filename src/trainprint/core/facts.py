"""What a training process notes beside its digests, because findings need it and the trace does not show it."""

from typing import TypedDict


class Trainable(TypedDict, total=False):
    """A parameter that an optimizer holds, and that requires a gradient."""

    is_matrix: bool
    is_half: bool
    branches: list[str]
    """The experts and other items of containers that it belongs to, outermost first."""
    rated_steps: int
    """The steps that had a settled learning rate above zero, and that loss scaling did not skip."""
    update: float
    """The learning rate times the gradient's norm, over the weight's norm, at one such step."""
    lost_gradient: bool
    """A backward pass gave it a gradient, which was gone when the optimizer stepped."""
    lost_all_gradients: bool
    """So were all the others of that optimizer."""


class Unheld(TypedDict):
    """A parameter that gets gradients, and that no optimizer has stepped."""

    step: int
    sightings: int
    has_idle_optimizer: bool


class Loader(TypedDict):
    """What the DataLoaders of one data set gave in the epochs that were trained on."""

    step: int
    epochs: int
    batches: int
    samples: int
    """In the first epoch."""
    repeats: int
    """How many batches an earlier one of their epoch had equalled."""
    repeat_step: int | None
    second_epoch_step: int | None
    compared_samples: int | None
    """Those that later epochs gave as the first did. It is None once an epoch has differed."""
    contents: int | None
    """A checksum of the first epoch, if that was finished, which does not depend on the order of the samples."""
    workers: int


class Event(TypedDict):
    step: int
    tensors: list[str]


class CollapsedRate(TypedDict):
    """From `step` on, every learning rate has stayed at or below `rate`."""

    step: int
    rate: float
    peak: float


class NonfiniteRow(TypedDict):
    kind: str
    tensor: str
    has_nan: bool


class NonfiniteStep(TypedDict):
    step: int
    rows: list[NonfiniteRow]


class Facts(TypedDict, total=False):
    optimizers: int
    trainable: dict[str, Trainable]
    unheld: dict[str, Unheld]
    unregistered: Event
    """Parameters in a model's plain lists and dicts, which get gradients and stand still."""
    collapsed_rate: CollapsedRate
    carried: Event
    in_eval: Event
    uninitialised: dict[str, str | None]
    """Each such parameter, with the line that made it."""
    untied: Event
    """The tensors are listed in pairs."""
    loaders: list[Loader]
    renewal: str
    """Why each step seems meant to have a batch of its own: `seed`, `loader` or `slice`."""
    sharded_over: list[int]
    """The data-parallel ranks of FSDP2."""
    watches_nonfinite: bool
    """The weights were read after every update."""
    nonfinite: NonfiniteStep
