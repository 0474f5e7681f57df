"""A stacked LSTM that classifies a sequence by its last output."""

import torch
from torch import nn

from trainprint.workloads.base import Dataset
from trainprint.workloads.options import Depth, Size
from trainprint.workloads.portable import Stream
from trainprint.workloads.synthetic import SyntheticWorkload


class Lstm(SyntheticWorkload):
    input_size: Size
    hidden_size: Size
    num_layers: Depth
    bidirectional: bool
    seq_len: Size

    def draw_inputs(self, stream: Stream) -> dict[str, torch.Tensor]:
        return {"sequence": stream.normal(self.seq_len, self.input_size)}

    def build_model(self, dataset: Dataset) -> nn.Module:
        return LstmClassifier(self)


class LstmClassifier(nn.Module):
    def __init__(self, options: Lstm) -> None:
        super().__init__()
        width, both_ways = options.hidden_size, options.bidirectional
        self.lstm = nn.LSTM(options.input_size, width, options.num_layers, batch_first=True, bidirectional=both_ways)
        self.head = nn.Linear(2 * width if both_ways else width, options.num_classes)

    def forward(self, sequence: torch.Tensor) -> torch.Tensor:
        outputs, _ = self.lstm(sequence)
        logits: torch.Tensor = self.head(outputs[:, -1])
        return logits
