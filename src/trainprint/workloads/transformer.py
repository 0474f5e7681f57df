"""What BERT, GPT-2, Llama and Mixtral share: a backbone from transformers under a linear classifier."""

from abc import abstractmethod
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import nn
from transformers.initialization import no_init_weights

from trainprint.workloads.attention import AttentionKernel, attention_kernel
from trainprint.workloads.base import Dataset
from trainprint.workloads.options import Depth, Dropout, Size, require_divides
from trainprint.workloads.portable import Stream
from trainprint.workloads.synthetic import SyntheticWorkload

_TOKENS_IN_USE = 128


class Transformer(SyntheticWorkload):
    hidden_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    intermediate_size: Size
    vocab_size: Size
    max_position_embeddings: Size
    seq_len: Size
    dropout: Dropout
    attention: AttentionKernel
    fused_optimizer: bool = False

    @model_validator(mode="after")
    def _require_fitting_sizes(self) -> Self:
        require_divides(self, "num_attention_heads", "hidden_size")
        if self.seq_len > self.max_position_embeddings:
            raise ValueError(f"seq_len={self.seq_len} exceeds max_position_embeddings={self.max_position_embeddings}")
        return self

    @abstractmethod
    def build_backbone(self) -> nn.Module: ...

    def backbone_settings(self) -> dict[str, Any]:
        """Return the config arguments that all model families share."""
        sizes = {"hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "max_position_embeddings"}
        fixed = {"attn_implementation": "sdpa", "use_cache": False, "bos_token_id": None, "eos_token_id": None}
        return self.model_dump(include=sizes) | fixed

    def pool(self, output: Any) -> torch.Tensor:
        """Return one vector for each sample. In a causal model only the last token has seen all the others."""
        last: torch.Tensor = output.last_hidden_state[:, -1]
        return last

    def extra_outputs(self, output: Any) -> dict[str, torch.Tensor]:
        """Return what the loss needs besides the logits."""
        return {}

    def draw_inputs(self, stream: Stream) -> dict[str, torch.Tensor]:
        return {"input_ids": stream.integers(min(_TOKENS_IN_USE, self.vocab_size), self.seq_len)}

    def build_model(self, dataset: Dataset) -> nn.Module:
        with no_init_weights():
            return TransformerClassifier(self)

    def initial_deviation(self, name: str, parameter: torch.Tensor) -> float:
        return 0.02

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        is_fused = self.fused_optimizer and not next(model.parameters()).is_meta
        return torch.optim.AdamW(model.parameters(), self.learning_rate, fused=is_fused or None)

    def logits(self, output: Any) -> torch.Tensor:
        return super().logits(output["logits"])


class TransformerClassifier(nn.Module):
    def __init__(self, workload: Transformer) -> None:
        super().__init__()
        self.workload = workload
        self.backbone = workload.build_backbone()
        self.head = nn.Linear(workload.hidden_size, workload.num_classes)

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        # To build a causal mask the library reads values, and the meta device, where memory is estimated, has none.
        length = input_ids.shape[1]
        mask = input_ids.new_ones(1, 1, length, length, dtype=torch.bool) if input_ids.is_meta else None
        with attention_kernel(self.workload.attention):
            output = self.backbone(input_ids=input_ids, attention_mask=mask)
        return {"logits": self.head(self.workload.pool(output)), **self.workload.extra_outputs(output)}
