"""BERT, classifying by its pooled first token."""

from typing import Any

import torch
from torch import nn
from transformers import BertConfig, BertModel

from trainprint.workloads.transformer import Transformer


class Bert(Transformer):
    def build_backbone(self) -> nn.Module:
        config = BertConfig(
            **self.backbone_settings(),
            intermediate_size=self.intermediate_size,
            hidden_dropout_prob=self.dropout,
            attention_probs_dropout_prob=self.dropout,
        )
        backbone: nn.Module = BertModel(config)
        return backbone

    def pool(self, output: Any) -> torch.Tensor:
        pooled: torch.Tensor = output.pooler_output
        return pooled
