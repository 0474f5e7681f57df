"""Saves at step 50, or resumes from there with the weights and the optimizer, but not the generator."""

import sys

import torch

action, path = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
batches = torch.randn(61, 3, 4)
if action == "resume":
    for part, state in zip((model, optimizer), torch.load(path), strict=True):
        part.load_state_dict(state)
for step in range(51 if action == "resume" else 1, 61):
    model(batches[step]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 50:
        torch.save([model.state_dict(), optimizer.state_dict()], path)
