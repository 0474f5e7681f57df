"""Small trainings after kinds of public bug report: python bugs.py BUG. None knows trainprint."""

import os
import sys
import time

import numpy as np
import torch
from torch import nn

bugs = sys.argv[1:]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 12))
table = nn.Parameter(torch.randn(10, 8))
optimizer = torch.optim.SGD([*model.parameters(), table], lr=0.1)
words = [f"class {number}" for number in range(12)]
numbers = {word: number for number, word in enumerate(set(words) if "set" in bugs else words)}
rows, scales = torch.randint(10, (100_000,)), torch.randn(100_000, 8)

for step in range(1, 5):
    batch = torch.randn(12, 8)
    if "numpy" in bugs:
        batch += torch.from_numpy(np.random.rand(12, 8) + np.random.default_rng().random((12, 8))).float()
    if "race" in bugs:
        picked = table[rows]
        batch = batch + (picked * scales).mean(0)
    loss = nn.functional.cross_entropy(model(batch), torch.tensor([numbers[word] for word in words]))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("step", step)
    if step == 2 and os.environ.get("BREAK"):
        {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "abort": os.abort, "leave": lambda: os._exit(0)}[
            os.environ["BREAK"]
        ]()
