"""Micro-batches that are each padded to their longest sample have other activations, and the same gradients."""

import contextlib
import sys

import pytest

from tests.support import Cli

SOURCE = """
import sys, torch
from torch import nn
from torch.nn import functional as F
has = set(sys.argv[1:]).__contains__
PAD = 7

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(500, 16), nn.Embedding(64, 16)
        self.norm, self.head = nn.LayerNorm(16, eps=1e-6 if has("epsilon") else 1e-5), nn.Linear(16, 500)

    def forward(self, mask, tokens):
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        mask = (torch.ones_like(mask) if has("unmasked") else mask)[..., None]
        return self.head(self.norm(x + (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)))

model = Tagger()
optimizer = torch.optim.AdamW(model.parameters())
generator = torch.Generator().manual_seed(int(has("data")))
for step in range(3):
    lengths = [40 + step] * 510 + [39 + step] * 2 if has("nearly_full") else [9, 20 + step, 5, 12]
    samples = [torch.randint(8, 500, (length,), generator=generator) for length in lengths]
    parts = [samples[:-2], samples[-2:]] if has("accumulate") else [samples]
    for part in parts:
        tokens = nn.utils.rnn.pad_sequence(part, batch_first=True, padding_value=PAD)
        tokens = F.pad(tokens, (0, 64 - tokens.shape[1]), value=PAD) if has("fixed_length") else tokens
        losses = F.cross_entropy(model(tokens != PAD, tokens).mT, tokens, ignore_index=PAD, reduction="sum")
        (losses / (sum(map(len, part)) * len(parts) if has("mean_of_means") else sum(lengths))).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TRAIN = ("--", sys.executable, "train.py")


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padding")
    (folder / "train.py").write_text(SOURCE)
    with contextlib.chdir(folder):
        cli = Cli(folder / "store")
        assert cli("record", "orchestrator=none", "calibrate=true", "name=whole", *TRAIN).code == 0
        yield cli


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ("accumulate", "rounding", "the same computation"),
        ("fixed_length", "rounding", "the same computation"),
        ("accumulate mean_of_means", "different", "how the loss is averaged over tokens"),
        ("accumulate unmasked", "different", "how padding is masked"),
        ("fixed_length epsilon", "different", "pad both to one fixed length"),
        ("accumulate data", "inconclusive", "holds other samples"),
        ("fixed_length data", "inconclusive", "holds other samples"),
    ],
)
def test_other_padding_is_told_from_a_bug_and_from_other_samples(cli, changes, expected, words):
    result = cli("diff", "whole@latest", "name=changed", *TRAIN, *changes.split()).json
    assert (result["result"], words in result["reason"]) == (expected, True), result["reason"]


def test_a_little_less_padding_is_no_subtle_bug(cli):
    first = cli("record", "orchestrator=none", *TRAIN, "nearly_full").json["run"]
    result = cli("diff", first, *TRAIN, "nearly_full", "accumulate").json
    assert result["result"] == "rounding", result["reason"]
