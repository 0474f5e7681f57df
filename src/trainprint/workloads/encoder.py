"""A one-layer transformer that classifies sentences, after Transformer Engine's encoder example."""

import math
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import torch
from pydantic import model_validator
from torch import nn

from trainprint.datasets.prepared import PADDING_ID, column_values, describe
from trainprint.workloads.attention import AttentionKernel, attention_kernel
from trainprint.workloads.base import Batch, Dataset, Workload
from trainprint.workloads.options import Depth, Dropout, LearningRate, Size, require_divides


@dataclass(frozen=True)
class Sentences:
    tokens: torch.Tensor
    labels: torch.Tensor
    vocabulary_size: int
    class_count: int

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        description = describe(table)
        assert description.vocabulary_size is not None
        tokens, labels = (torch.from_numpy(column_values(table, name)) for name in ("tokens", "label"))
        return cls(tokens, labels, description.vocabulary_size, len(description.labels))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, positions: torch.Tensor) -> Batch:
        tokens = self.tokens[positions].long()
        return Batch({"tokens": tokens, "mask": tokens != PADDING_ID}, self.labels[positions])


class Encoder(Workload):
    hidden_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    intermediate_size: Size
    seq_len: Size
    dropout: Dropout
    attention: AttentionKernel
    learning_rate: LearningRate

    @model_validator(mode="after")
    def _require_whole_heads(self) -> Self:
        require_divides(self, "num_attention_heads", "hidden_size")
        return self

    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        return Dataset.from_table(prepared, Sentences.from_table)

    def build_model(self, dataset: Dataset) -> nn.Module:
        assert isinstance(dataset.train, Sentences)
        return SentenceClassifier(self, dataset.train.vocabulary_size, dataset.train.class_count)

    def initial_deviation(self, name: str, parameter: torch.Tensor) -> float:
        deviation = super().initial_deviation(name, parameter)
        # The query's weights carry attention's scale, which lets them learn faster than a scale on the scores would.
        return deviation / math.sqrt(self.hidden_size // self.num_attention_heads) if ".query." in name else deviation

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=self.learning_rate, weight_decay=1e-4)


class DotProductAttention(nn.Module):
    """Runs the attention kernel. It is a separate module, so that the kernel's output gets a digest of its own."""

    def __init__(self, options: Encoder) -> None:
        super().__init__()
        self.heads, self.dropout, self.kernel = options.num_attention_heads, options.dropout, options.attention

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (query, key, value))
        with attention_kernel(self.kernel, has_mask=True):
            mixed = nn.functional.scaled_dot_product_attention(
                query, key, value, mask[:, None, None, :], dropout_p=self.dropout if self.training else 0.0, scale=1.0
            )
        return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, options: Encoder) -> None:
        super().__init__()
        width = options.hidden_size
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.attention = DotProductAttention(options)
        self.projection = nn.Linear(width, width, bias=False)
        self.attention_dropout = nn.Dropout(options.dropout)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.expand = nn.Linear(width, options.intermediate_size, bias=False)
        self.relu = nn.ReLU()
        self.contract = nn.Linear(options.intermediate_size, width, bias=False)
        self.mlp_dropout = nn.Dropout(options.dropout)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(hidden)
        mixed = self.attention(self.query(normed), self.key(normed), self.value(normed), mask)
        hidden = hidden + self.attention_dropout(self.projection(mixed))
        update = self.contract(self.relu(self.expand(self.mlp_norm(hidden))))
        output: torch.Tensor = hidden + self.mlp_dropout(update)
        return output


class SentenceClassifier(nn.Module):
    def __init__(self, options: Encoder, vocabulary_size: int, class_count: int) -> None:
        super().__init__()
        width = options.hidden_size
        self.embedding = nn.Embedding(vocabulary_size, width, padding_idx=PADDING_ID)
        self.blocks = nn.ModuleList(Block(options) for _ in range(options.num_hidden_layers))
        self.head = nn.Sequential(
            nn.Linear(options.seq_len * width, width), nn.Linear(width, width), nn.Linear(width, class_count)
        )

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, mask)
        logits: torch.Tensor = self.head(hidden.flatten(1))
        return logits
