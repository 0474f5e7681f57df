"""The click-through DNN of PaddleRec's Criteo example: one sparse embedding table under ReLU layers."""

from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa
import torch
from pydantic import Field
from torch import nn

from trainprint.datasets.prepared import PADDING_ID, column_values
from trainprint.datasets.slots import SlotLayout
from trainprint.workloads.base import Batch, Dataset, Workload
from trainprint.workloads.lazy_adam import LazyAdam
from trainprint.workloads.options import Count, LearningRate, Size


@dataclass(frozen=True)
class Impressions:
    ids: torch.Tensor
    """Row numbers in the embedding table, ordered by sample and then by slot, with one padding id at the end."""
    starts: torch.Tensor
    counts: torch.Tensor
    dense: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, positions: torch.Tensor) -> Batch:
        counts = self.counts[positions, :, None]
        places = torch.arange(max(1, int(counts.max())))
        ids = self.ids[torch.where(places < counts, self.starts[positions, :, None] + places, -1)]
        return Batch({"ids": ids, "dense": self.dense[positions]}, self.labels[positions])


class Ctr(Workload, SlotLayout):
    num_embeddings: Count = Field(ge=2)
    embedding_dim: Size
    hidden_sizes: tuple[Size, ...] = Field(max_length=1_000)
    learning_rate: LearningRate

    def build_dataset(self, prepared: pa.Table | None, seed: int) -> Dataset:
        return Dataset.from_table(prepared, self._read_split)

    def _read_split(self, table: pa.Table) -> Impressions:
        ids, counts, labels = (torch.from_numpy(column_values(table, name)) for name in ("ids", "counts", "label"))
        # Ids beyond the table wrap round, past the padding row.
        rows = torch.where(ids == PADDING_ID, ids, (ids - 1) % (self.num_embeddings - 1) + 1)
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        dense = torch.from_numpy(column_values(table, "dense")) if self.dense_slots else torch.zeros(len(labels), 0)
        return Impressions(torch.cat([rows, torch.tensor([PADDING_ID])]), starts, counts, dense, labels)

    def build_model(self, dataset: Dataset) -> nn.Module:
        return ClickModel(self)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return LazyAdam(model.parameters(), self.learning_rate)

    def score(self, logits: torch.Tensor, target: torch.Tensor) -> dict[str, float]:
        """Add the AUC, unless all samples have one class or a score is not finite."""
        scores, odds = super().score(logits, target), logits[:, 1] - logits[:, 0]
        if 0 < target.sum() < len(target) and odds.isfinite().all():
            scores["auc"] = area_under_curve(odds, target)
        return scores


class ClickModel(nn.Module):
    def __init__(self, options: Ctr) -> None:
        super().__init__()
        self.embedding = nn.Embedding(options.num_embeddings, options.embedding_dim, PADDING_ID, sparse=True)
        features = len(options.sparse_slots) * options.embedding_dim + sum(options.dense_sizes.values())
        widths = [features, *options.hidden_sizes]
        self.layers = nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(widths[-1], 2)

    def forward(self, ids: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        slots = self.embedding(ids).sum(dim=2)
        logits: torch.Tensor = self.head(self.layers(torch.cat([slots.flatten(1), dense], dim=1)))
        return logits


def area_under_curve(scores: torch.Tensor, target: torch.Tensor) -> float:
    """Return the exact probability that a click scores above a miss, counting a tie as half."""
    clicks, misses = scores[target == 1], scores[target == 0].sort().values
    below, up_to = (torch.searchsorted(misses, clicks, side=side).sum().item() for side in ("left", "right"))
    return (below + up_to) / (2 * len(clicks) * len(misses))
