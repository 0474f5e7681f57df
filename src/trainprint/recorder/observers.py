"""What a timer, an operator tracer or a sketcher must offer to follow a recorded training."""

from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from trainprint.recorder.names import Model, Named


class StepListener(Protocol):
    def step_begins(self, step: int) -> None: ...

    def step_ends(self, step: int) -> None: ...


class Observer(Protocol):
    """Sees the training's own tensors, where the recorder keeps only their digests."""

    def model_begins(self, model: Model) -> None: ...

    def module_begins(
        self, module: nn.Module, name: str, depth: int, arguments: tuple[Any, dict[str, Any]]
    ) -> None: ...

    def module_ends(self, module: nn.Module, depth: int, output: Any) -> None: ...

    def see_gradients(self, optimizer: Optimizer, parameters: Named) -> None: ...

    def step_ends(self, step: int) -> None: ...

    def close(self) -> None: ...
