"""Trains a small regression with Accelerate, on as many processes as `accelerate launch` starts."""

import accelerate
import torch

accelerate.utils.set_seed(7)
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1))
loader = torch.utils.data.DataLoader(torch.randn(96, 25), batch_size=16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), loader)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(torch.nn.functional.mse_loss(model(batch[:, 1:]), batch[:, :1]))
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("state")
accelerator.end_training()
