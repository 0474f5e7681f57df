"""Mixtral: Llama with routed experts, and a loss that keeps them evenly used."""

from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import nn
from transformers import MixtralConfig, MixtralModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from trainprint.workloads.base import Batch
from trainprint.workloads.llama import Llama
from trainprint.workloads.options import Depth


class Mixtral(Llama):
    num_local_experts: Depth
    num_experts_per_tok: Depth
    router_aux_loss_coef: float = Field(ge=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _require_enough_experts(self) -> Self:
        chosen, experts = self.num_experts_per_tok, self.num_local_experts
        if chosen > experts:
            raise ValueError(f"num_experts_per_tok={chosen} exceeds num_local_experts={experts}")
        return self

    def build_backbone(self) -> nn.Module:
        config = MixtralConfig(
            **self.backbone_settings(),
            num_local_experts=self.num_local_experts,
            num_experts_per_tok=self.num_experts_per_tok,
            output_router_logits=True,
            # Left to itself, the library picks a kernel by device and version.
            experts_implementation="eager",
        )
        backbone: nn.Module = MixtralModel(config)
        return backbone

    def extra_outputs(self, output: Any) -> dict[str, torch.Tensor]:
        scores = tuple(layer.float() for layer in output.router_logits)
        return {"auxiliary_loss": load_balancing_loss_func(scores, self.num_local_experts, self.num_experts_per_tok)}

    def loss(self, output: Any, batch: Batch) -> torch.Tensor:
        auxiliary: torch.Tensor = output["auxiliary_loss"]
        return super().loss(output, batch) + self.router_aux_loss_coef * auxiliary
