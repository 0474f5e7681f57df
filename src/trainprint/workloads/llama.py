"""Llama 2."""

from decimal import Decimal
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import nn
from transformers import LlamaConfig, LlamaModel

from trainprint.workloads.options import Size, require_divides
from trainprint.workloads.transformer import Transformer


class Llama(Transformer):
    num_key_value_heads: Size
    rope_theta: float = Field(ge=1, allow_inf_nan=False)

    @model_validator(mode="after")
    def _require_fitting_heads(self) -> Self:
        require_divides(self, "num_key_value_heads", "num_attention_heads")
        if self._head_size % 2:
            raise ValueError(f"hidden_size / num_attention_heads is {self._head_size}; rotary heads need an even size")
        return self

    @property
    def _head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def backbone_settings(self) -> dict[str, Any]:
        return super().backbone_settings() | {
            "intermediate_size": self.intermediate_size,
            "num_key_value_heads": self.num_key_value_heads,
            "attention_dropout": self.dropout,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
        }

    def build_backbone(self) -> nn.Module:
        backbone: nn.Module = LlamaModel(LlamaConfig(**self.backbone_settings()))
        return backbone

    def initialize(self, model: nn.Module, seed: int) -> None:
        super().initialize(model, seed)
        # The library's rotary frequencies come from a vectorised `pow`, whose last bit depends on the CPU.
        exponents = (Decimal(-index) / self._head_size for index in range(0, self._head_size, 2))
        frequencies = torch.tensor([float(Decimal(self.rope_theta) ** exponent) for exponent in exponents])
        for name, buffer in model.named_buffers():
            if name.endswith("inv_freq"):
                buffer.copy_(frequencies)
