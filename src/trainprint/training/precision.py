"""How a precision plugs into the training loop."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from trainprint.errors import UsageError


class Precision:
    def __init__(self, device: torch.device) -> None:
        self.scaler = torch.amp.GradScaler(device.type, enabled=False)

    def prepare(self, model: nn.Module) -> nn.Module:
        return model

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def verify(self) -> None:
        """Nothing can stand in for fp32."""

    def platform(self) -> dict[str, str]:
        return {"precision_path": "native"}


def build_precision(name: str, device: torch.device) -> Precision:
    if name != "fp32":
        raise UsageError(f"Unknown precision '{name}'. The known ones are: fp32.")
    return Precision(device)
